//! IDX, the format of MNIST. The labels' file lies beside the images', under the usual name.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{Images, read_bytes};

pub fn read(path: &Path) -> Result<Images> {
    let bytes = read_bytes(path)?;
    let (sizes, pixels) = parse(&bytes)?;
    let [count, height @ (1..), width @ (1..)] = sizes[..] else {
        bail!("it holds no images; name the images' file, and the labels' is found beside it")
    };
    let labels_path = labels_beside(path)?;
    let read_labels = || {
        let bytes = read_bytes(&labels_path)?;
        let (sizes, labels) = parse(&bytes)?;
        ensure!(sizes == [count], "expected one label for each of {count} images, found {}", labels.len());
        Ok(labels.iter().map(u8::to_string).collect())
    };
    Ok(Images {
        shape: [1, height, width],
        labels: read_labels().with_context(|| format!("its labels, {}", labels_path.display()))?,
        pixels: pixels.chunks(height * width).map(<[u8]>::to_vec).collect(),
    })
}

pub fn labels_beside(images: &Path) -> Result<PathBuf> {
    let name = images.file_name().unwrap_or_default().to_string_lossy();
    ensure!(name.contains("images"), "its name needs the word `images`, so that the `labels` file can be found");
    Ok(images.with_file_name(name.replace("images", "labels").replace("idx3", "idx1")))
}

/// The sizes of the dimensions, and the values.
fn parse(bytes: &[u8]) -> Result<(Vec<usize>, &[u8])> {
    let [0, 0, 8, dimensions, rest @ ..] = bytes else { bail!("it is not an IDX file of unsigned bytes") };
    let (header, values) = rest.split_at_checked(4 * usize::from(*dimensions)).context("its header is cut short")?;
    let sizes: Vec<usize> = header.as_chunks().0.iter().map(|size| u32::from_be_bytes(*size) as usize).collect();
    let promised = sizes.iter().fold(1, |product: usize, size| product.saturating_mul(*size));
    ensure!(
        promised == values.len(),
        "its header promises {promised} values, but it has {}; fetch it again",
        values.len()
    );
    Ok((sizes, values))
}
