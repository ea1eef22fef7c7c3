//! What to change when memory runs out in a call that leaves no Python frame, and so is known only by its line's text.

const FIX_PAIRS: &str =
    "this makes a value for every pair: go through the rows in chunks, and keep only what you need from each chunk";
pub const FIX_COMPREHENSION: &str =
    "the comprehension keeps every item: make them on demand, with a generator or a data set, or in pieces";
const FIX_ARITHMETIC: &str = "check the operands' shapes, since (N, 1) with (N,) broadcasts to (N, N); if they are \
    right, work in place or in chunks, since each operator makes a whole new array";
/// These operators suggest arrays: lists and strings either lack them, or give a small result.
const ARRAY_OPERATORS: [&str; 5] = [" - ", " / ", " == ", " < ", " > "];
/// A product with a transpose compares every row with every other.
const PRODUCTS: [&str; 5] = [" @ ", "matmul(", "mm(", "bmm(", "dot("];
const TRANSPOSES: [&str; 4] = [".T", ".mT", ".t()", ".transpose("];

/// The first entry that matches gives the advice. A text matches only at the start of a name.
const LINES: &[(&[&str], &str)] = &[
    (
        &["itertools.product(", "(product(", "combinations(", "permutations("],
        "the combinations multiply: iterate over them one at a time or in chunks (`itertools.islice`), or draw a \
         sample",
    ),
    (
        &[".toarray(", ".todense(", ".to_dense("],
        "keep the matrix sparse, which most estimators accept, or make only a slice of its rows dense at a time",
    ),
    (&["cdist(", "np.outer(", "np.corrcoef(", "[:, None] -", "[:, None, :] -", "[:, np.newaxis] -"], FIX_PAIRS),
    (
        &["np.concatenate(", "np.vstack(", "np.hstack(", "np.stack(", "np.append(", "torch.cat(", "torch.stack("],
        "joining holds the pieces and the result at once: allocate the result first (`np.empty`, or `np.memmap` on \
         disk) and fill it piece by piece, or keep less of each piece",
    ),
    (
        &["np.tile(", "np.repeat(", ".repeat(", "meshgrid("],
        "broadcast in place of copying: `np.broadcast_to`, a tensor's `.expand`, or `np.meshgrid(sparse=True)`",
    ),
    (
        &["one_hot(", "np.eye(", "to_categorical("],
        "keep the labels as integers, and encode one batch at a time if the loss needs that; or use a sparse matrix",
    ),
    (
        &[".to_pandas("],
        "convert fewer columns or one batch at a time, or pass `split_blocks=True, self_destruct=True` to Arrow",
    ),
    (&[".astype("], "this makes a copy: convert one chunk or batch at a time, or to a smaller dtype such as `float32`"),
    (
        &["np.array(", "np.asarray("],
        "NumPy copies the whole input, with floats as `float64` and text padded to the longest string: pass \
         `dtype=np.float32`, or `dtype=object` for text; or convert it in pieces",
    ),
    (&[".tolist(", ".to_pylist("], "Python's objects take several times an array's memory: convert a slice at a time"),
    (
        &["np.zeros(", "np.ones(", "np.full("],
        "give the array a smaller `dtype` than `float64`, keep it on disk in a `np.memmap`, or work on it in pieces",
    ),
    (
        &["bincount(", "np.arange(", "torch.arange(", "randperm(", "permutation("],
        "the result's length depends on an input value, so look for a value that is far too large: map ids to small \
         ones first, with `np.unique(return_inverse=True)`, or draw only as many as you need",
    ),
    (
        &["np.diag(", "torch.diag(", "diag_embed(", "torch.eye("],
        "this makes a square matrix for one diagonal: multiply by the vector itself, or use a sparse matrix",
    ),
    (
        &[".imap(", ".imap_unordered(", "executor.map(", "as_completed("],
        "this keeps every worker's result: iterate over them and reduce each as it arrives, or return only what is \
         needed",
    ),
    (&["fetchall("], "iterate over the cursor, or take `fetchmany(10_000)` at a time"),
    (&["gather(*"], "every task is made at once and keeps its result: feed a few workers from a bounded queue"),
    (
        &["einsum("],
        "its result or an intermediate has a value for every pair of indices: work in chunks of one index; for \
         attention, use `scaled_dot_product_attention`",
    ),
    (&["dumps("], "this builds the whole text in memory first: use `dump(value, file)`, straight to the file"),
    (
        &["pickle.load("],
        "a pickle is loaded all at once: store the data in pieces, or store arrays as `.npy` and memory-map them",
    ),
    (
        &[".read()", ".readlines(", ".read_text(", ".read_bytes("],
        "this reads the whole file: iterate over its lines, or read it in chunks with `read(size)`",
    ),
    (
        &["list(", "dict(", "sorted("],
        "this gathers every item before any is used: iterate over them one at a time, or take a smaller sample",
    ),
];

pub fn fix_for_line(source: &str) -> Option<&'static str> {
    let code = source.split('#').next()?;
    let has = |text: &&str| {
        let starts_name = |at: usize| !code[..at].ends_with(|it: char| it.is_alphanumeric() || it == '_');
        code.match_indices(text).any(|(at, _)| !text.starts_with(char::is_alphabetic) || starts_name(at))
    };
    let is_of_pairs = PRODUCTS.iter().any(has) && TRANSPOSES.iter().any(has);
    let by_call = LINES.iter().find(|entry| entry.0.iter().any(has)).map(|entry| entry.1);
    let is_comprehension = ["= [", "= {", "return [", "return {"].iter().any(has) && has(&" for ");
    let is_arithmetic = ARRAY_OPERATORS.iter().any(|it| outside_arguments(code).contains(it))
        || (has(&" - ") && [") ** 2", ")**2"].iter().any(has));
    let by_form = [(is_of_pairs, FIX_PAIRS), (is_comprehension, FIX_COMPREHENSION), (is_arithmetic, FIX_ARITHMETIC)];
    by_call.or(by_form.into_iter().find(|it| it.0).map(|it| it.1))
}

/// The code without call arguments and indices, because arithmetic there is mostly on plain numbers.
fn outside_arguments(code: &str) -> String {
    let (mut open, mut kept, mut last) = (Vec::new(), String::new(), ' ');
    for next in code.chars() {
        match next {
            '(' | '[' => open.push(last.is_alphanumeric() || "_)]".contains(last)),
            ')' | ']' => _ = open.pop(),
            _ if !open.contains(&true) => kept.push(next),
            _ => {}
        }
        last = next;
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_known_by_its_most_telling_call() {
        for (line, word) in [
            ("x = np.array(counts.toarray())", "sparse"),
            ("d = torch.cdist(a, b)", "every pair"),
            ("scores = queries @ keys.T", "every pair"),
            ("scores = torch.mm(a, a.t())", "every pair"),
            ("all = np.vstack(parts).astype(float)", "joining"),
            ("grid = x.repeat(n, 1)", "broadcast"),
            ("y = F.one_hot(y)", "integers"),
            ("frame = table.to_pandas()", "self_destruct"),
            ("rows = values.tolist()", "a slice"),
            ("x = images.astype(float) / 255", "float32"),
            ("names = np.array(list(lines))", "dtype=object"),
            ("texts = np.array(column.tolist())", "dtype=object"),
            ("frames = [frame for frame in decode(n - 1)]", "comprehension"),
            ("error = (probe('a') - truth).mean()", "broadcasts"),
            ("mse = np.mean((y - guess) ** 2)", "broadcasts"),
            ("counts = np.bincount(ids)", "far too large"),
            ("y = np.diag(weights) @ x", "diagonal"),
            ("done = list(pool.imap(work, files))", "return only"),
            ("rows = cursor.fetchall()", "fetchmany"),
            ("await asyncio.gather(*jobs)", "bounded queue"),
            ("grid = np.array(list(itertools.product(a, b)))", "islice"),
            ("scores = torch.einsum('id,jd->ij', q, k)", "one index"),
            ("rows = list(reader)", "gathers"),
            ("table = np.zeros((n, n))", "memmap"),
            ("file.write(json.dumps(rows))", "straight to"),
            ("data = pickle.load(file)", "pieces"),
            ("text = file.read()", "its lines"),
            ("pairs = list(combinations(rows, 2))", "one at a time"),
        ] {
            assert!(fix_for_line(line).is_some_and(|fix| fix.contains(word)), "{line}");
        }
        assert_eq!(fix_for_line("y = x @ w + b"), None);
        assert_eq!(fix_for_line("y = solve(x[n - 1], steps / 2)"), None);
        assert_eq!(fix_for_line("model.predict(x); model.state_dict()  # list(x)"), None);
    }
}
