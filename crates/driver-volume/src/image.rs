//! Whether an image asks for the driver, and the environment in which it finds the volume.

use serde_json::Value;

use crate::paths::{COMPAT_DIRECTORY, MOUNT_POINT};

/// The largest image config that is read.
pub const MAX_IMAGE_CONFIG_BYTES: usize = 4 << 20;

/// What engines give an image that sets no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Why text is not an image config.
#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    /// The text is over [`MAX_IMAGE_CONFIG_BYTES`].
    #[error("over the limit of {MAX_IMAGE_CONFIG_BYTES} bytes for an image config")]
    TooLarge,
    /// The text is not JSON.
    #[error("not JSON in UTF-8: {0}")]
    Syntax(#[from] serde_json::Error),
    /// The text is JSON, but not one image's config.
    #[error("{0}; give one image's config, as from `docker inspect IMAGE` or `skopeo inspect --config`")]
    Shape(&'static str),
}

/// The parts of an OCI or Docker image config that concern the driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageConfig {
    env: Vec<String>,
    has_volume_label: bool,
}

impl ImageConfig {
    /// Reads an image's config blob, the `config` object alone, or what `docker inspect` prints.
    pub fn parse(text: &[u8]) -> Result<Self, ImageError> {
        if text.len() > MAX_IMAGE_CONFIG_BYTES {
            return Err(ImageError::TooLarge);
        }
        let document: Value =
            serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text))?;
        let image = match document.as_array().map(Vec::as_slice) {
            Some([image]) => image,
            Some(_) => return Err(ImageError::Shape("the list does not hold exactly one image")),
            None => &document,
        };
        let has_any = |keys: &[&str]| keys.iter().any(|key| image.get(key).is_some());
        if has_any(&["layers", "manifests"]) {
            return Err(ImageError::Shape("this is an image manifest or index"));
        }
        if !has_any(&["config", "Config", "rootfs", "Env", "Labels", "Cmd", "Entrypoint"]) {
            return Err(ImageError::Shape("there is no `config`, `Config` or `Env` field"));
        }

        let config = image.get("config").or(image.get("Config")).unwrap_or(image);
        if !config.is_object() && !config.is_null() {
            return Err(ImageError::Shape("`config` is not an object"));
        }
        let env: Option<Vec<String>> = serde_json::from_value(config["Env"].clone())
            .map_err(|_| ImageError::Shape("`Env` is not a list of strings"))?;
        let label = config["Labels"]["com.nvidia.volumes.needed"].as_str();
        Ok(Self {
            env: env.unwrap_or_default(),
            has_volume_label: label.is_some_and(|label| !label.is_empty()),
        })
    }

    /// `NVIDIA_VISIBLE_DEVICES` decides if it is set; otherwise the label `com.nvidia.volumes.needed`.
    pub fn needs_driver(&self) -> bool {
        self.variable("NVIDIA_VISIBLE_DEVICES")
            .map_or(self.has_volume_label, |devices| !matches!(devices, "" | "void"))
    }

    /// `PATH` and `LD_LIBRARY_PATH`, with the volume's directories after the image's own.
    ///
    /// The image's compat directory comes ahead of the volume's, so its `libcuda` wins even if it is older.
    pub fn environment(&self) -> [(&'static str, String); 2] {
        let in_volume = |directory| format!("{MOUNT_POINT}/{directory}");
        let libraries = [COMPAT_DIRECTORY.into(), in_volume("lib"), in_volume("lib64")];
        [
            ("PATH", append(self.variable("PATH").unwrap_or(DEFAULT_PATH), &[in_volume("bin")])),
            ("LD_LIBRARY_PATH", append(self.variable("LD_LIBRARY_PATH").unwrap_or_default(), &libraries)),
        ]
    }

    /// The last setting wins, as it does in an engine.
    fn variable(&self, name: &str) -> Option<&str> {
        self.env.iter().rev().find_map(|setting| setting.strip_prefix(name)?.strip_prefix('='))
    }
}

fn append(list: &str, directories: &[String]) -> String {
    let is_new = |directory: &&str| !list.split(':').any(|entry| entry.trim_end_matches('/') == *directory);
    // An empty entry would mean the working directory.
    let own = Some(list).filter(|list| !list.is_empty());
    own.into_iter().chain(directories.iter().map(String::as_str).filter(is_new)).collect::<Vec<_>>().join(":")
}
