//! IDX, the format of MNIST. The labels' file lies beside the images', under the usual name.

use anyhow::{Context, Result, bail, ensure};

use crate::data::files::File;
use crate::data::{Cell, Table};

pub fn read(file: &File) -> Result<Table> {
    let bytes = file.bytes()?;
    let (sizes, pixels) = parse(&bytes)?;
    let [count, height @ (1..), width @ (1..)] = sizes[..] else {
        bail!("it holds no images; name the images' file, and the labels' is found beside it")
    };
    let labels_file = labels_beside(file)?;
    let read_labels = || {
        let bytes = labels_file.bytes()?;
        let (sizes, labels) = parse(&bytes)?;
        ensure!(sizes == [count], "expected one label for each of {count} images, found {}", labels.len());
        Ok(labels.to_vec())
    };
    let labels = read_labels().with_context(|| format!("its labels, {}", labels_file.own_name()))?;
    let row =
        |(image, label): (&[u8], u8)| vec![Cell::pixels([1, height, width], image.to_vec()), label.to_string().into()];
    Ok(Table::numbered(["image", "label"], pixels.chunks(height * width).zip(labels).map(row)))
}

pub fn labels_beside(images: &File) -> Result<File> {
    ensure!(
        images.own_name().contains("images"),
        "its name needs the word `images`, so that the `labels` file can be found"
    );
    let name = images.own_name().replace("images", "labels").replace("idx3", "idx1");
    images.beside(&name).with_context(|| format!("its labels, {name}, are not beside it"))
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
