//! Times as SLURM writes them.

use std::time::Duration;

/// `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`, so that what `squeue` prints can be passed on.
pub fn parse(text: &str) -> Result<Duration, String> {
    const DAY: u64 = 86_400;
    let numbers: Option<Vec<u32>> = text.replacen('-', ":", 1).split(':').map(|part| part.parse().ok()).collect();
    let numbers =
        numbers.filter(|_| text.split_once('-').is_none_or(|(days, _)| !days.contains(':'))).unwrap_or_default();
    let units: &[u64] = match (text.contains('-'), numbers.len()) {
        (true, 2..=4) => &[DAY, 3600, 60, 1],
        (false, 1..=2) => &[60, 1],
        (false, 3) => &[3600, 60, 1],
        _ if text == "UNLIMITED" => return Ok(Duration::MAX),
        _ => &[],
    };
    match numbers.iter().zip(units).map(|(number, unit)| u64::from(*number) * unit).sum() {
        0 => Err("expected a time above zero as SLURM writes it: minutes, M:S, H:M:S or D-H:M:S".to_owned()),
        seconds => Ok(Duration::from_secs(seconds)),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_form_has_slurms_units() {
        let seconds = |text| super::parse(text).ok().map(|time| time.as_secs());
        assert_eq!(
            ["90", "1:30", "2:00:01", "1-2", "1-0:1", "1-00:00:05"].map(seconds),
            [5400, 90, 7201, 93_600, 86_460, 86_405].map(Some)
        );
        assert_eq!(["", "0", "2h", "-1", "1:2-3", "1:2:3:4"].map(seconds), [None; 6]);
    }
}
