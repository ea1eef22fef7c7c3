//! What to change when a library's C code keeps the memory. To add a library, add an entry and a test's row.

/// An entry matches the module that the growing line was calling, or a package above that module.
const LIBRARIES: &[(&[&str], &str)] = &[
    (
        &["h5py", "tables", "netCDF4", "h5netcdf"],
        "each open HDF5 file and dataset keeps its caches: `close()` the file when done, or open it in a `with` block; \
         h5py's `rdcc_nbytes=` bounds the cache of chunks",
    ),
    (
        &["sklearn.ensemble", "sklearn.tree"],
        "every tree keeps its nodes: set `min_samples_leaf=` or `max_depth=`, lower `n_estimators`, and drop fitted \
         models that are not needed",
    ),
];

/// `name` is a package, or a function in one.
pub fn fix_for_native(name: &str) -> Option<&'static str> {
    let is_in =
        |package: &&str| name.strip_prefix(package).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    LIBRARIES.iter().find(|entry| entry.0.iter().any(is_in)).map(|entry| entry.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_known_by_its_whole_name() {
        for (calling, word) in [("h5py._hl.files.make_fid", "close()"), ("sklearn.tree._classes._fit", "max_depth")] {
            assert!(fix_for_native(calling).is_some_and(|fix| fix.contains(word)), "{calling}");
        }
        assert_eq!((fix_for_native("tablesaw.read"), fix_for_native("tables").is_some()), (None, true));
    }
}
