//! cuDNN's recurrent layers. PyTorch asks where each weight lies in one buffer, and how much to keep for backward.

use crate::context::INVALID_VALUE;
use crate::export::{Out, Status, put};
use crate::{context, context_memory, notes};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard};

const LSTM: usize = 2;
/// By `cudnnRNNMode_t`: ReLU, tanh, LSTM and GRU.
const GATES: [usize; 4] = [1, 1, 4, 3];
const TRAINING: c_int = 1;
/// PyTorch keeps one set of dropout's states for each device.
const DROPOUT_STATES_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Default)]
struct Network {
    cell: usize,
    directions: usize,
    layers: usize,
    element_bytes: usize,
    input: usize,
    hidden: usize,
    /// Smaller than `hidden` in an LSTM with projections.
    output: usize,
}

impl Network {
    /// The rows and columns of each matrix of one direction of one layer: the input's, the recurrent, a projection.
    fn matrices(&self, pseudo_layer: usize) -> Vec<(usize, usize)> {
        let input = if pseudo_layer < self.directions { self.input } else { self.output * self.directions };
        let gates = |columns| std::iter::repeat_n((self.hidden, columns), GATES[self.cell]);
        let projection = (self.output != self.hidden).then_some((self.output, self.hidden));
        gates(input).chain(gates(self.output)).chain(projection).collect()
    }

    /// Where a matrix starts, in elements. All the matrices come first, and then all the biases.
    fn matrix_at(&self, pseudo_layer: usize, index: usize) -> usize {
        let earlier = (0..pseudo_layer).flat_map(|it| self.matrices(it));
        earlier.chain(self.matrices(pseudo_layer).into_iter().take(index)).map(|(rows, columns)| rows * columns).sum()
    }

    fn bias_at(&self, pseudo_layer: usize, index: usize) -> usize {
        self.matrix_at(self.layers * self.directions, 0) + (pseudo_layer * 2 * GATES[self.cell] + index) * self.hidden
    }
}

#[derive(Default)]
struct Descriptors {
    networks: BTreeMap<usize, Network>,
    /// The time steps in a batch of sequences.
    steps: BTreeMap<usize, usize>,
    /// The rows and columns of a tensor that describes a weight.
    shapes: BTreeMap<usize, (usize, usize)>,
}

fn descriptors() -> MutexGuard<'static, Descriptors> {
    static ALL: std::sync::LazyLock<Mutex<Descriptors>> = std::sync::LazyLock::new(Mutex::default);
    ALL.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn network(descriptor: usize) -> Result<Network, Status> {
    descriptors().networks.get(&descriptor).copied().ok_or(INVALID_VALUE)
}

export!(
    fn cudnnSetRNNDescriptor_v8(
        descriptor: usize,
        _: c_int,
        cell: c_int,
        _: c_int,
        is_bidirectional: c_int,
        _: c_int,
        kind: c_int,
        _: c_int,
        _: c_int,
        input: c_int,
        hidden: c_int,
        output: c_int,
        layers: c_int,
    ) {
        let [cell, input, hidden, output, layers] = [cell, input, hidden, output, layers].map(|it| it as usize);
        // Float, double, and then the 16-bit types.
        let element_bytes = [4, 8].get(kind as usize).copied().unwrap_or(2);
        let (directions, output) = (1 + is_bidirectional as usize, if output == 0 { hidden } else { output });
        let network = Network { cell: cell % GATES.len(), directions, layers, element_bytes, input, hidden, output };
        descriptors().networks.insert(descriptor, network);
        Ok(())
    }
    fn cudnnSetRNNDataDescriptor(descriptor: usize, _: c_int, _: c_int, length: c_int, batch: c_int) {
        descriptors().steps.insert(descriptor, length as usize * batch as usize);
        Ok(())
    }
    fn cudnnGetRNNWeightSpaceSize(_: usize, descriptor: usize, out: Out<usize>) {
        network(descriptor).and_then(|it| put(out, it.bias_at(it.layers * it.directions, 0) * it.element_bytes))
    }
    fn cudnnGetRNNWeightParams(
        _: usize,
        descriptor: usize,
        pseudo_layer: c_int,
        _: usize,
        weights: usize,
        index: c_int,
        matrix_shape: usize,
        matrix: Out<usize>,
        bias_shape: usize,
        bias: Out<usize>,
    ) {
        let (network, layer, index) = (network(descriptor)?, pseudo_layer as usize, index as usize);
        let shape = *network.matrices(layer).get(index).ok_or(INVALID_VALUE)?;
        descriptors().shapes.extend([(matrix_shape, shape), (bias_shape, (network.hidden, 1))]);
        put(matrix, weights + network.matrix_at(layer, index) * network.element_bytes)?;
        put(bias, weights + network.bias_at(layer, index) * network.element_bytes)
    }
    fn cudnnGetTensorNdDescriptor(descriptor: usize, _: c_int, _: usize, count: Out<c_int>, sizes: Out<[c_int; 3]>) {
        let (rows, columns) = *descriptors().shapes.get(&descriptor).ok_or(INVALID_VALUE)?;
        put(count, 3).and(put(sizes, [1, rows as c_int, columns as c_int]))
    }
    fn cudnnGetRNNTempSpaceSizes(
        _: usize,
        descriptor: usize,
        mode: c_int,
        sequences: usize,
        workspace: Out<usize>,
        reserve: Out<usize>,
    ) {
        notes::assume(
            "cuDNN's recurrent layers keep each gate and state of each time step, plus as much for a workspace",
        );
        let (network, steps) = (network(descriptor)?, descriptors().steps.get(&sequences).copied().unwrap_or(0));
        let values = GATES[network.cell] + 1 + usize::from(network.cell == LSTM);
        let layer = steps * network.directions * network.hidden * values * network.element_bytes;
        let kept = if mode == TRAINING { layer * network.layers } else { 0 };
        context_memory::allow_for(context::current()?, (kept.max(layer) + kept) as u64 / 2);
        put(workspace, kept.max(layer)).and(put(reserve, kept))
    }
    fn cudnnDropoutGetStatesSize(_: usize, out: Out<usize>) {
        put(out, DROPOUT_STATES_BYTES)
    }
    fn cudnnDestroyRNNDescriptor(descriptor: usize) {
        descriptors().networks.remove(&descriptor);
        Ok(())
    }
    fn cudnnDestroyRNNDataDescriptor(descriptor: usize) {
        descriptors().steps.remove(&descriptor);
        Ok(())
    }
    fn cudnnDestroyTensorDescriptor(descriptor: usize) {
        descriptors().shapes.remove(&descriptor);
        Ok(())
    }
);

create!(cudnnCreateRNNDescriptor cudnnCreateRNNDataDescriptor cudnnCreateDropoutDescriptor);
succeed!(cudnnSetDropoutDescriptor cudnnRestoreDropoutDescriptor cudnnDestroyDropoutDescriptor cudnnRNNForward
    cudnnRNNBackwardData_v8 cudnnRNNBackwardWeights_v8);
