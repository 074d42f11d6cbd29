//! One image's objects. Each line has a class, and then a box's centre and size or an outline's points, as shares of the image.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::data::{Bounds, Line, Remarks};
use crate::settings::read_text;

/// Labelling tools round past an image's edge.
const TOLERANCE: f32 = 0.01;

/// `classes` is how many have names, or zero if none has.
pub fn read(path: &Path, classes: usize, has_keypoints: bool, remarks: &mut Remarks) -> Result<Vec<(usize, Bounds)>> {
    let (text, mut objects, mut seen) = (read_text(path)?, Vec::new(), HashSet::new());
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let (class, bounds) =
            object(line, classes, has_keypoints).with_context(|| format!("line {number} of {}", path.display()))?;
        if bounds.area() == 0.0 {
            remarks.add("boxes left out for having no area", Line::from(number));
        } else if !seen.insert((class, bounds.0.map(f32::to_bits))) {
            remarks.add("boxes left out for being listed twice", Line::from(number));
        } else {
            objects.push((class, bounds));
        }
    }
    Ok(objects)
}

fn object(line: &str, classes: usize, has_keypoints: bool) -> Result<(usize, Bounds)> {
    const FORM: &str =
        "write a class's number, the centre's x and y, the width and the height, with spaces between them";
    let number = |word: &str| word.parse::<f32>().with_context(|| format!("`{word:.40}` is no number; {FORM}"));
    let numbers: Vec<f32> =
        line.split_whitespace().take(if has_keypoints { 5 } else { usize::MAX }).map(number).collect::<Result<_>>()?;
    let (class, shares) = (numbers[0], &numbers[1..]);
    let bounds = match (shares, shares.as_chunks::<2>()) {
        (&[x, y, width, height], _) => Bounds::around([x, y], [width.max(0.0), height.max(0.0)]),
        (_, (points @ [_, _, _, ..], [])) => Bounds(std::array::from_fn(|edge| {
            points
                .iter()
                .map(|point| point[edge % 2])
                .reduce(if edge < 2 { f32::min } else { f32::max })
                .unwrap_or_default()
        })),
        _ => bail!("it has {} numbers; {FORM}", numbers.len()),
    };
    if let Some(stray) = shares.iter().find(|share| !(-TOLERANCE..=1.0 + TOLERANCE).contains(*share)) {
        bail!("{stray} is not from 0 to 1; divide pixels by the image's width and height");
    }
    ensure!(class >= 0.0 && class.fract() == 0.0, "its class is {class}; {FORM}");
    ensure!(classes == 0 || (class as usize) < classes, "its class is {class}, and `names` has 0 to {}", classes - 1);
    Ok((class as usize, bounds.within([1, 1])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_a_box_or_an_outline() {
        let expected = (2, Bounds([0.25, 0.0, 0.75, 0.5]));
        for line in ["2 0.5 0.25 0.5 0.5", " 2.0\t.5  2.5e-1 0.5 0.5 ", "2 0.25 0.5 0.5 -0.001 0.75 0.25"] {
            assert_eq!(object(line, 3, false).unwrap(), expected);
        }
        assert_eq!(object("2 0.5 0.25 0.5 0.5 0.3 0.3 2", 3, true).unwrap(), expected);
    }

    #[test]
    fn a_fault_is_named() {
        for (line, expected) in [
            ("cat 0.5 0.5 0.1 0.1", "`cat` is no number"),
            ("0 0,5 0,5 0,1 0,1", "`0,5` is no number"),
            ("0 0.5 0.5 0.1 0.1 0.9", "it has 6 numbers"),
            ("0", "it has 1 numbers"),
            ("0 120 80 30 30", "120 is not from 0 to 1"),
            ("0 nan 0.5 0.1 0.1", "NaN is not from 0 to 1"),
            ("0.5 0.5 0.1 0.1 1", "its class is 0.5"),
            ("3 0.5 0.5 0.1 0.1", "`names` has 0 to 2"),
        ] {
            assert!(format!("{:#}", object(line, 3, false).unwrap_err()).contains(expected), "{line}");
        }
    }
}
