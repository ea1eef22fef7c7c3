//! What to change when memory runs out within a known function. To add a library, add an entry and a test's row.

use crate::record::evidence::Site;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    Loading,
    Evaluation,
    Saving,
    Other,
}

pub struct Call {
    /// A library's function is written `package:function`, and the user's has no package. A final `*` matches any
    /// ending.
    names: &'static [&'static str],
    pub phase: Phase,
    pub fix: &'static str,
}

impl Call {
    /// Whether the advice is guessed from the name of the user's function. The line's text may give better advice.
    pub fn is_guess(&self) -> bool {
        !self.names[0].contains(':')
    }

    /// Whether the advice is less specific than that for a model or a comprehension.
    pub fn is_vague(&self) -> bool {
        self.phase == Phase::Loading && self.is_guess()
    }
}

const CALLS: &[Call] = &[
    Call {
        names: &["pandas:read_csv", "pandas:read_table"],
        phase: Phase::Loading,
        fix: "read it in pieces with `chunksize=100_000`, or read less with `usecols=` and `dtype=`",
    },
    Call {
        names: &["pandas:read_json"],
        phase: Phase::Loading,
        fix: "store it as JSON lines, and read it in pieces with `lines=True, chunksize=100_000`",
    },
    Call {
        names: &["pandas:read_sql*"],
        phase: Phase::Loading,
        fix: "read it in pieces with `chunksize=100_000`, on a connection that streams its results",
    },
    Call {
        names: &["pandas:read_parquet", "pyarrow.parquet:read_table"],
        phase: Phase::Loading,
        fix: "read less with `columns=` and `filters=`, or in pieces with `ParquetFile(path).iter_batches()`",
    },
    Call {
        names: &["pandas:merge"],
        phase: Phase::Other,
        fix: "look for keys that repeat or are missing on both sides, since each pair makes a row: \
              `validate=\"many_to_one\"` refuses them, and `.dropna(subset=key)` drops the missing ones",
    },
    Call {
        names: &["pandas:get_dummies"],
        phase: Phase::Other,
        fix: "pass `sparse=True`, or encode a column of many values as `category` codes",
    },
    Call {
        names: &["numpy:load"],
        phase: Phase::Loading,
        fix: "map a `.npy` file in place of reading it, with `mmap_mode=\"r\"`",
    },
    Call {
        names: &["torch.serialization:load"],
        phase: Phase::Loading,
        fix: "map the file in place of reading it, with `torch.load(path, mmap=True)`",
    },
    Call {
        names: &["json:load", "json:loads"],
        phase: Phase::Loading,
        fix: "store one record a line, and parse them one at a time: Python objects take several times as much memory \
              as their text",
    },
    Call {
        names: &["transformers.modeling_utils:from_pretrained"],
        phase: Phase::Loading,
        fix: "load it in a smaller type with `dtype=torch.bfloat16`, or straight to the GPU with `device_map=\"auto\"`",
    },
    Call {
        names: &["torch.serialization:save"],
        phase: Phase::Saving,
        fix: "save the checkpoint straight to a file, not to a buffer, and make no copy of the tensors for it",
    },
    Call {
        names: &["transformers:save_pretrained"],
        phase: Phase::Saving,
        fix: "save the checkpoint in smaller pieces, with `max_shard_size=\"1GB\"`",
    },
    Call {
        names: &["pandas:pivot*", "pandas:unstack", "pandas:crosstab"],
        phase: Phase::Other,
        fix: "the result has a cell for every row and column key: keep the data in long format with \
              `groupby(..., observed=True)`, or build a `scipy.sparse` matrix from the keys' codes",
    },
    Call {
        names: &["pandas:concat"],
        phase: Phase::Other,
        fix: "`concat` holds the pieces and the result at once: reduce each piece first (`usecols=`, smaller \
              dtypes), or append them to a file",
    },
    Call {
        names: &["pandas:read_excel", "openpyxl:load_workbook"],
        phase: Phase::Loading,
        fix: "stream its rows with `openpyxl.load_workbook(path, read_only=True)`, or convert it to CSV or Parquet \
              once",
    },
    Call {
        names: &["numpy:loadtxt", "numpy:genfromtxt"],
        phase: Phase::Loading,
        fix: "read it in pieces with `max_rows=`, or with `pandas.read_csv(dtype=\"float32\", chunksize=100_000)`",
    },
    Call {
        names: &["numpy:svd", "scipy.linalg:svd"],
        phase: Phase::Other,
        fix: "pass `full_matrices=False`, which avoids an N x N matrix, where N is the input's longer side",
    },
    Call {
        names: &["scipy.spatial:pdist", "scipy.spatial:cdist", "sklearn.metrics.pairwise:*"],
        phase: Phase::Other,
        fix: "this makes a value for every pair: go through the rows in chunks, as \
              `sklearn.metrics.pairwise_distances_chunked` does, and keep only the nearest",
    },
    Call {
        names: &["scipy.cluster:linkage", "sklearn.cluster._agglomerative:*"],
        phase: Phase::Other,
        fix: "hierarchical clustering keeps every pair's distance: cluster a sample, give scikit-learn a sparse \
              `connectivity=`, or use `Birch` or `MiniBatchKMeans`",
    },
    Call {
        names: &["sklearn.cluster._dbscan:*"],
        phase: Phase::Other,
        fix: "DBSCAN keeps every point's neighbours at once: lower `eps`, merge duplicates and pass \
              `sample_weight=`, or use `OPTICS`",
    },
    Call {
        names: &[
            "sklearn.gaussian_process:*",
            "sklearn.kernel_ridge:*",
            "sklearn.decomposition._kernel_pca:*",
            "sklearn.cluster._spectral:*",
        ],
        phase: Phase::Other,
        fix: "its kernel matrix has a value for every pair of rows: fit on a sample, or approximate it with \
              `Nystroem`",
    },
    Call {
        names: &["sklearn.ensemble._forest:*"],
        phase: Phase::Other,
        fix: "the trees grow until their leaves are pure, with a value for each class in each node: set \
              `min_samples_leaf=` or `max_depth=`, or lower `n_estimators`",
    },
    Call {
        names: &["sklearn.preprocessing._encoders:*"],
        phase: Phase::Other,
        fix: "keep `sparse_output=True`, or bound the columns with `max_categories=` or `min_frequency=`",
    },
    Call {
        names: &["sklearn.preprocessing._polynomial:*"],
        phase: Phase::Other,
        fix: "the columns multiply with `degree`: lower it, pass `interaction_only=True`, or select features first",
    },
    Call {
        names: &["xgboost:train", "xgboost:fit", "lightgbm:train", "lightgbm:fit"],
        phase: Phase::Other,
        fix: "the booster's histograms grow with the features, bins, leaves and targets: lower `max_bin` or \
              `max_depth`, and give it `float32` data",
    },
    Call {
        names: &["h5py:__getitem__", "h5py:__array__"],
        phase: Phase::Loading,
        fix: "a slice of a dataset is read whole: take a smaller slice at a time, or iterate over the dataset",
    },
    Call {
        names: &["xml.etree:parse", "xml.etree:XML", "xml.dom:parse"],
        phase: Phase::Loading,
        fix: "parse it as a stream with `ElementTree.iterparse`, and `.clear()` each element when done",
    },
    Call {
        names: &["multiprocessing.pool:map", "multiprocessing.pool:starmap"],
        phase: Phase::Other,
        fix: "`map` lists all its inputs and keeps all its results: use `imap`, and reduce each result as it comes",
    },
    Call {
        names: &["datasets:from_dict", "datasets:from_list", "datasets:from_pandas"],
        phase: Phase::Loading,
        fix: "this builds the data set in memory: `Dataset.from_generator` writes it to disk as it goes",
    },
    Call {
        names: &["torchmetrics:compute"],
        phase: Phase::Evaluation,
        fix: "the metric keeps every update until its `reset()`: call that after each `compute()`; for a curve, \
              `thresholds=200` keeps counts in place of predictions",
    },
    Call {
        names: &["transformers.tokenization_utils_base:__call__", "tokenizers:encode_batch"],
        phase: Phase::Other,
        fix: "tokenize a thousand texts at a time, keep the ids as arrays, and pad each batch when it is used",
    },
    Call {
        names: &[
            "tokenizers:train*",
            "transformers:train_new_from_iterator",
            "sentencepiece:Train*",
            "sentencepiece:_Train",
        ],
        phase: Phase::Other,
        fix: "a tokenizer's trainer keeps every distinct word: train on a sample, and set a `pre_tokenizer` that \
              splits the text, since otherwise each line counts as one word (SentencePiece samples with \
              `input_sentence_size=`)",
    },
    Call {
        names: &["torch.utils.data.sampler.RandomSampler:__iter__"],
        phase: Phase::Other,
        fix: "`shuffle=True` makes a Python list of every index: pass a `sampler=` that draws from a NumPy \
              permutation, or `RandomSampler(replacement=True)`",
    },
    Call {
        names: &["pandas:resample", "pandas.core.resample:*", "pandas:asfreq", "pandas:date_range"],
        phase: Phase::Other,
        fix: "this makes a row for every period from the first time to the last: look for a stray timestamp, use a \
              coarser frequency, or group by `.dt.floor(freq)`, which skips empty periods",
    },
    Call {
        names: &["pandas.core.groupby:*"],
        phase: Phase::Other,
        fix: "with categorical keys, pass `observed=True`, or every combination of them gets a row; and prefer \
              `agg` to `apply`, which keeps a result for each group",
    },
    Call {
        names: &["pandas:explode", "pandas:melt"],
        phase: Phase::Other,
        fix: "every other column is repeated for each new row: select the columns that you need first, or do it in \
              chunks",
    },
    Call {
        names: &["pandas:to_sql"],
        phase: Phase::Saving,
        fix: "write it in pieces, a slice of rows at a time: `chunksize=` alone still converts the whole frame \
              first",
    },
    Call {
        names: &["numpy:histogram*", "matplotlib:hist"],
        phase: Phase::Other,
        fix: "pass a number of `bins` and a `range`: one outlier can add very many automatic bins, and each dimension \
              multiplies them",
    },
    Call {
        names: &["numpy:cov", "numpy:corrcoef"],
        phase: Phase::Other,
        fix: "this makes a value for every pair of rows: pass `rowvar=False` if the variables are columns, or work \
              in blocks",
    },
    Call {
        names: &["numpy:median", "numpy:percentile", "numpy:quantile", "numpy:nanmedian", "numpy:nanpercentile"],
        phase: Phase::Other,
        fix: "this function sorts a copy: pass `overwrite_input=True`, or compute it on a sample, or on one chunk of \
              the other axis at a time",
    },
    Call {
        names: &["scipy.interpolate._rbf:*", "scipy.interpolate._rbfinterp:*"],
        phase: Phase::Other,
        fix: "this interpolator builds a matrix with a value for every pair of points: use `RBFInterpolator` with \
              `neighbors=`, or fewer points",
    },
    Call {
        names: &["sklearn.manifold._mds:*", "sklearn.manifold._isomap:*", "sklearn.cluster._affinity_propagation:*"],
        phase: Phase::Other,
        fix: "this estimator keeps a value for every pair of rows: fit on a sample, or use a method that works from \
              nearest neighbours",
    },
    Call {
        names: &["sklearn:silhouette_*", "sklearn.impute._knn:*"],
        phase: Phase::Other,
        fix: "scikit-learn computes distances in chunks of 1 GiB: lower that with \
              `sklearn.set_config(working_memory=64)`, or use a sample",
    },
    Call {
        names: &["sklearn:confusion_matrix"],
        phase: Phase::Other,
        fix: "the matrix has a cell for every pair of distinct labels: check that you pass classes, and not scores or \
              ids",
    },
    Call {
        names: &["sklearn.preprocessing._label:*"],
        phase: Phase::Other,
        fix: "pass `sparse_output=True`, or keep the labels as integers",
    },
    Call {
        names: &["sklearn.feature_extraction.text:*"],
        phase: Phase::Other,
        fix: "the vectorizer keeps every term until the end, even with `max_features`: use `HashingVectorizer` on \
              chunks, or a shorter `ngram_range`",
    },
    Call {
        names: &["matplotlib:savefig"],
        phase: Phase::Other,
        fix: "the canvas is `figsize` times `dpi`: lower them; with `bbox_inches=\"tight\"`, look for text far \
              outside the axes, and downsample a large image before `imshow`",
    },
    Call {
        names: &["PIL.Image:resize", "PIL.Image:convert", "PIL.ImageFile:load"],
        phase: Phase::Other,
        fix: "the whole image is decoded, at up to four bytes a pixel: check its `size` first, shrink a JPEG with \
              `draft()` or `thumbnail()`, or work in tiles",
    },
    Call {
        names: &["copy:deepcopy"],
        phase: Phase::Other,
        fix: "this copies all that the object refers to, data included: copy only the part that changes, or use \
              `copy.copy`",
    },
    Call {
        names: &["joblib.parallel:__call__"],
        phase: Phase::Other,
        fix: "`Parallel` keeps every result: pass `return_as=\"generator\"` and reduce each as it comes, or lower \
              `n_jobs`",
    },
    Call {
        names: &["transformers:generate"],
        phase: Phase::Other,
        fix: "generate for fewer prompts at a time, or lower `max_new_tokens` or `num_beams`",
    },
    Call {
        names: &["transformers.trainer:evaluation_loop"],
        phase: Phase::Evaluation,
        fix: "lower `per_device_eval_batch_size`; with `compute_metrics`, evaluation also keeps every batch's logits, \
              which `preprocess_logits_for_metrics` can reduce",
    },
    Call {
        names: &["lightning:_evaluation_step", "pytorch_lightning:_evaluation_step", "validation_step"],
        phase: Phase::Evaluation,
        fix: "lower the `batch_size` of the validation DataLoader",
    },
    Call {
        names: &["validate", "validate_model", "validation", "evaluate", "evaluate_*", "evaluation", "eval", "eval_*"],
        phase: Phase::Evaluation,
        fix: "validate in batches no larger than training's, under `torch.no_grad()`, and split any operation on the \
              whole validation set into pieces",
    },
    Call {
        names: &["save", "save_*"],
        phase: Phase::Saving,
        fix: "write each part straight to a file while saving, and make no copy of the whole",
    },
    Call {
        names: &["load", "load_*", "read_*", "build_*"],
        phase: Phase::Loading,
        fix: "load it in pieces or on demand, or ask for more memory",
    },
];

/// `function` is `module.name` for a library's, and a bare name for the user's.
fn call(function: &str) -> Option<&'static Call> {
    let (module, name) = function.rsplit_once('.').unwrap_or(("", function));
    let matches = |pattern: &&str| {
        let (package, wanted) = pattern.split_once(':').unwrap_or(("", pattern));
        module.strip_prefix(package).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            && wanted.strip_suffix('*').map_or(name == wanted, |start| name.starts_with(start))
    };
    CALLS.iter().find(|call| call.names.iter().any(matches))
}

pub fn is_known_call(function: &str) -> bool {
    call(function).is_some()
}

pub fn call_at(site: Option<&Site>) -> Option<&'static Call> {
    call(site?.within.as_deref()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_known_by_its_package_and_its_whole_name() {
        let says = |function, word| call(function).is_some_and(|call| call.fix.contains(word));
        assert!(says("pandas.io.parsers.readers.read_csv", "chunksize"));
        assert!(says("pandas.io.sql.read_sql_query", "streams"));
        assert!(says("eval_epoch", "no_grad") && says("json.loads", "one record"));
        for (function, word) in [
            ("pandas.core.frame.DataFrame.pivot_table", "every row"),
            ("pandas.core.reshape.concat.concat", "pieces"),
            ("openpyxl.reader.excel.load_workbook", "read_only"),
            ("numpy.lib._npyio_impl.genfromtxt", "max_rows"),
            ("numpy.linalg._linalg.svd", "full_matrices"),
            ("sklearn.metrics.pairwise.cosine_similarity", "chunks"),
            ("scipy.cluster.hierarchy.linkage", "sample"),
            ("sklearn.cluster._dbscan.DBSCAN.fit_predict", "eps"),
            ("sklearn.kernel_ridge.KernelRidge.fit", "Nystroem"),
            ("sklearn.ensemble._forest.BaseForest.fit", "max_depth"),
            ("sklearn.preprocessing._encoders.OneHotEncoder.transform", "sparse_output"),
            ("sklearn.preprocessing._polynomial.PolynomialFeatures.transform", "degree"),
            ("xgboost.sklearn.XGBModel.fit", "max_bin"),
            ("h5py._hl.dataset.Dataset.__getitem__", "smaller slice"),
            ("transformers.tokenization_utils_base.PreTrainedTokenizerBase.__call__", "at a time"),
            ("tokenizers.implementations.byte_level_bpe.ByteLevelBPETokenizer.train_from_iterator", "a sample"),
            ("torch.utils.data.sampler.RandomSampler.__iter__", "sampler="),
            ("pandas.core.resample.Resampler.mean", "stray timestamp"),
            ("pandas.core.groupby.groupby.GroupBy.sum", "observed=True"),
            ("pandas.core.frame.DataFrame.explode", "repeated"),
            ("pandas.core.generic.NDFrame.to_sql", "slice of rows"),
            ("numpy.lib._histograms_impl.histogramdd", "`range`"),
            ("numpy.lib._function_base_impl.cov", "rowvar"),
            ("numpy.lib._function_base_impl.median", "overwrite_input"),
            ("scipy.interpolate._rbfinterp.RBFInterpolator.__init__", "neighbors="),
            ("sklearn.manifold._mds.MDS.fit", "a sample"),
            ("sklearn.metrics.cluster._unsupervised.silhouette_score", "working_memory"),
            ("sklearn.metrics._classification.confusion_matrix", "not scores"),
            ("sklearn.preprocessing._label.LabelBinarizer.transform", "sparse_output"),
            ("sklearn.feature_extraction.text.CountVectorizer.fit_transform", "HashingVectorizer"),
            ("matplotlib.figure.Figure.savefig", "dpi"),
            ("PIL.Image.Image.resize", "tiles"),
            ("copy.deepcopy", "copy.copy"),
            ("joblib.parallel.Parallel.__call__", "return_as"),
            ("xml.etree.ElementTree.parse", "iterparse"),
            ("multiprocessing.pool.Pool.starmap", "imap"),
            ("datasets.arrow_dataset.Dataset.from_list", "from_generator"),
            ("torchmetrics.classification.precision_recall_curve.BinaryPrecisionRecallCurve.compute", "reset"),
            ("transformers.generation.utils.GenerationMixin.generate", "num_beams"),
        ] {
            assert!(says(function, word), "{function}");
        }
        for unknown in ["pandasql.read_csv", "sklearn.base.validate", "validate_inputs", "merge", "numpy.loads", ""] {
            assert!(!is_known_call(unknown), "{unknown}");
        }
    }
}
