//! An OCI image archive of one folder, made without a container engine.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::dist::{architecture, sha256, tar};
use crate::shell::{CommandExt, command};

pub struct Image<'a> {
    /// With its tag.
    pub name: &'a str,
    pub entrypoint: &'a [&'a str],
    pub user: &'a str,
}

impl Image<'_> {
    pub fn write(&self, root: &Path, archive: &Path) -> Result<()> {
        let work = tempfile::tempdir()?;
        let layout = work.path().join("layout");
        fs::create_dir_all(layout.join("blobs/sha256"))?;
        let blob = |kind: &str, bytes: &[u8]| {
            let digest = sha256(bytes);
            fs::write(layout.join("blobs/sha256").join(&digest), bytes)?;
            let media_type = format!("application/vnd.oci.image.{kind}");
            anyhow::Ok(json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": bytes.len()}))
        };

        let files = work.path().join("layer.tar");
        tar(root, &files)?;
        command("gzip --no-name --keep").arg(&files).run()?;
        let layer = blob("layer.v1.tar+gzip", &fs::read(files.with_added_extension("gz"))?)?;
        let config = json!({
            "architecture": architecture(),
            "os": "linux",
            "config": {"Entrypoint": self.entrypoint, "User": self.user, "Env": ["PATH=/usr/bin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&fs::read(files)?))]},
        });
        let config = blob("config.v1+json", config.to_string().as_bytes())?;
        let media_type = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": [layer]});
        let mut manifest = blob("manifest.v1+json", manifest.to_string().as_bytes())?;
        let tag = self.name.rsplit(':').next();
        manifest["annotations"] =
            json!({"io.containerd.image.name": self.name, "org.opencontainers.image.ref.name": tag});

        let path = |blob: &Value| format!("blobs/{}", blob["digest"].as_str().unwrap_or_default().replace(':', "/"));
        for (name, contents) in [
            ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
            ("index.json", json!({"schemaVersion": 2, "manifests": [manifest]})),
            // What `docker load` reads.
            ("manifest.json", json!([{"Config": path(&config), "RepoTags": [self.name], "Layers": [path(&layer)]}])),
        ] {
            fs::write(layout.join(name), contents.to_string())?;
        }
        tar(&layout, archive)
    }
}
