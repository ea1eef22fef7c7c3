//! From the path that a user gives to the files of a checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use memwarden_judge::common::size::format_count;
use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};

use crate::error::{Error, Result, quoted};
use crate::header::MAX_HEADER_BYTES;
use crate::shard::{PICKLE, open_regular, other_format};

/// A ref holds one commit hash.
const MAX_REF_BYTES: u64 = 128;
/// The longest path that macOS accepts.
const MAX_SHARD_NAME_BYTES: usize = 1024;
/// What sets the Hugging Face cache, in the order in which its own library looks.
const CACHE_VARIABLES: [(&str, &str); 4] =
    [("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")];
/// The variants that diffusers' repositories hold beside their plain weights.
const VARIANTS: [&str; 7] = ["fp16", "bf16", "fp32", "fp8", "ema", "non_ema", "no_ema"];

pub(crate) struct Located {
    pub files: Vec<PathBuf>,
    /// The index, if there is one, and the file in which it puts each tensor.
    pub index: Option<(PathBuf, BTreeMap<String, usize>)>,
}

pub(crate) fn locate(path: &Path) -> Result<Located> {
    if path.is_dir() {
        in_directory(&snapshot(path).unwrap_or_else(|| path.to_owned()))
    } else if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
        from_index(path)
    } else {
        Ok(Located { files: vec![path.to_owned()], index: None })
    }
}

/// The current snapshot of a model's directory in the Hugging Face cache.
fn snapshot(directory: &Path) -> Option<PathBuf> {
    let mut commit = String::new();
    open_regular(&directory.join("refs/main")).ok()?.0.take(MAX_REF_BYTES).read_to_string(&mut commit).ok()?;
    Some(directory.join("snapshots").join(inside(commit.trim())?)).filter(|snapshot| snapshot.is_dir())
}

/// The snapshot of a model that is named by its Hub id, where no file has that name.
pub(crate) fn cached(id: &Path) -> Option<PathBuf> {
    let id = id.to_str().filter(|name| !id.exists() && inside(name).is_some() && name.matches('/').count() <= 1)?;
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let directory = |name, below: &str| {
        let value = variable(name)?;
        let path = value.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        Some(path.unwrap_or(value.into()).join(below))
    };
    let cache = CACHE_VARIABLES.into_iter().find_map(|(name, below)| directory(name, below));
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache/huggingface/hub")))?;
    snapshot(&cache.join(format!("models--{}", id.replace('/', "--"))))
}

/// `unet.fp16.safetensors` is another copy of `unet.safetensors`, if that is there too. Either may be in shards.
fn without_variants<'a>(files: &[&'a String]) -> Vec<&'a String> {
    let plain = |name: &str| {
        let parts = name.split(['.', '-']).filter(|part| *part != "of" && part.parse::<u32>().is_err());
        let (variants, rest): (Vec<_>, Vec<_>) = parts.partition(|part| VARIANTS.contains(part));
        (rest.join("."), variants.is_empty())
    };
    let present: BTreeSet<_> = files.iter().map(|name| plain(name)).collect();
    let is_copy = |(base, is_plain): (String, bool)| !is_plain && present.contains(&(base, true));
    files.iter().copied().filter(|name| !is_copy(plain(name))).collect()
}

fn in_directory(directory: &Path) -> Result<Located> {
    let listing = directory.read_dir().and_then(|entries| entries.collect::<std::io::Result<Vec<_>>>());
    let listing = listing.map_err(|cause| Error::io(directory, cause))?;
    let mut names: Vec<_> = listing.iter().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    // Among them are the "._" companions that macOS leaves in archives.
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    let ending = |end: &str| names.iter().filter(|name| name.ends_with(end)).collect::<Vec<_>>();

    // The order in which transformers looks.
    for usual in ["model.safetensors", "model.safetensors.index.json"] {
        if names.iter().any(|name| name == usual) {
            return if usual.ends_with("json") {
                from_index(&directory.join(usual))
            } else {
                Ok(Located { files: vec![directory.join(usual)], index: None })
            };
        }
    }
    match (&ending(".safetensors.index.json")[..], &without_variants(&ending(".safetensors"))[..]) {
        ([index], _) => from_index(&directory.join(index)),
        ([one, other, ..], _) => {
            Err(Error::refused(directory, format!("it has several indexes, such as {one} and {other}: name one")))
        }
        ([], []) => match [".bin", ".pt", ".pth", ".ckpt"].into_iter().flat_map(ending).next() {
            Some(name) => {
                Err(Error::refused(directory, format!("it has no .safetensors file, and {name} looks like {PICKLE}")))
            }
            None => Err(Error::missing(directory, "it has no .safetensors file".to_owned())),
        },
        ([], files) => match files.iter().find_map(|name| absent_sibling(name, &names)) {
            Some(absent) => Err(Error::missing(&directory.join(absent), "this shard is missing".to_owned())),
            None => Ok(Located { files: files.iter().map(|name| directory.join(name)).collect(), index: None }),
        },
    }
}

/// With no index, names like `model-00002-of-00005.safetensors` still show a gap: each one implies its neighbours.
fn absent_sibling(name: &str, sorted: &[String]) -> Option<String> {
    let (front, back) = name.rsplit_once("-of-")?;
    let (stem, digits) = front.rsplit_once('-')?;
    let (number, total): (u32, u32) = (digits.parse().ok()?, back.split('.').next()?.parse().ok()?);
    let sibling = |number: u32| format!("{stem}-{number:0width$}-of-{back}", width = digits.len());
    let present = |name: &String| sorted.binary_search(name).is_ok();
    // Some writers count from zero, and then may stop one short of the total.
    let last = total.saturating_sub(present(&sibling(0)).into());
    let neighbours = [number.saturating_sub(1), number.saturating_add(1)];
    let padded = digits.len() > 1 && digits.len() == back.find('.')?;
    neighbours.into_iter().filter(|n| padded && (1..=last).contains(n)).map(sibling).find(|name| !present(name))
}

fn from_index(path: &Path) -> Result<Located> {
    let refuse = |cause: String| Error::refused(path, cause);
    let (file, metadata) = open_regular(path)?;
    if metadata.len() > MAX_HEADER_BYTES {
        return Err(refuse(format!(
            "it is too large for an index: the limit is {} bytes",
            format_count(MAX_HEADER_BYTES)
        )));
    }
    let mut json = Vec::new();
    file.take(MAX_HEADER_BYTES).read_to_end(&mut json).map_err(|cause| Error::io(path, cause))?;
    if json.starts_with(b"\xff\xfe") || json.starts_with(b"\xfe\xff") {
        return Err(refuse("it is UTF-16 text: save it as UTF-8".to_owned()));
    }
    let Index { weight_map } =
        serde_json::from_slice(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&json)).map_err(|error| {
            let expected = if error.is_data() { "a safetensors index" } else { "valid JSON" };
            refuse(other_format(&json).unwrap_or(format!("it is not {expected}: {error}")))
        })?;
    if weight_map.shard_of.is_empty() {
        return Err(refuse("its weight_map is empty".to_owned()));
    }

    let WeightMap { shards, mut shard_of } = weight_map;
    let mut files = Vec::new();
    let mut places = vec![0; shards.len()];
    for (name, number) in shards {
        let relative = inside(&name).ok_or_else(|| {
            refuse(format!("the shard name {} is not a path inside the index's directory", quoted(&name)))
        })?;
        // Don't resolve the index's path first. In the Hugging Face cache, the index is a link to another directory.
        let file = path.with_file_name(relative);
        if file.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound) {
            let index = quoted(&path.file_name().unwrap_or_default().to_string_lossy());
            return Err(Error::missing(&file, format!("this shard is missing, though {index} lists it")));
        }
        places[number] = files.len();
        files.push(file);
    }
    shard_of.values_mut().for_each(|number| *number = places[*number]);
    Ok(Located { files, index: Some((path.to_owned(), shard_of)) })
}

/// `name` as a path that can't climb out of a directory, on any system.
fn inside(name: &str) -> Option<&Path> {
    let path = Path::new(name);
    let descends = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    (descends && path.file_name().is_some() && name.len() <= MAX_SHARD_NAME_BYTES && !name.contains(['\\', '\0']))
        .then_some(path)
}

#[derive(Deserialize)]
#[serde(expecting = "an object with a weight_map")]
struct Index {
    weight_map: WeightMap,
}

/// Shards are numbered as they first appear.
#[derive(Default)]
struct WeightMap {
    shards: BTreeMap<String, usize>,
    shard_of: BTreeMap<String, usize>,
}

impl<'de> Deserialize<'de> for WeightMap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for WeightMap {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object from tensor names to file names")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some((tensor, shard)) = map.next_entry::<String, String>()? {
            let next = self.shards.len();
            let number = *self.shards.entry(shard).or_insert(next);
            if self.shard_of.get(&tensor).is_some_and(|&other| other != number) {
                return Err(de::Error::custom(format!("it puts tensor {} in two shards", quoted(&tensor))));
            }
            self.shard_of.insert(tensor, number);
        }
        Ok(self)
    }
}
