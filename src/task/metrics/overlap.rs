//! How much of a reference an answer has.

use super::ratio;

pub const NAMES: [&str; 3] = ["exact_match", "f1", "rouge_l"];

/// Of each of [`NAMES`], the best over the references.
pub fn scores(answer: &str, references: &[String]) -> [f64; 3] {
    let (words, pieces) = (squad_words(answer), rouge_words(answer));
    references.iter().fold([0.0; 3], |best, reference| {
        let (wanted_words, wanted_pieces) = (squad_words(reference), rouge_words(reference));
        let is_exact = f64::from(words == wanted_words);
        let own = [
            is_exact,
            f_measure(shared(&words, &wanted_words), &words, &wanted_words).max(is_exact),
            f_measure(longest_common_subsequence(&pieces, &wanted_pieces), &pieces, &wanted_pieces),
        ];
        std::array::from_fn(|metric| own[metric].max(best[metric]))
    })
}

/// The longest of the classes whose words the answer starts with, in any case.
pub fn named_class(answer: &str, classes: &[String]) -> Option<usize> {
    let answer =
        answer.trim_start_matches(|letter: char| letter.is_whitespace() || "\"'*`".contains(letter)).to_lowercase();
    let is_named = |class: &usize| {
        answer
            .strip_prefix(&classes[*class].to_lowercase())
            .is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
    };
    (0..classes.len()).filter(is_named).max_by_key(|&class| classes[class].len())
}

/// As SQuAD's script has them: in lower case, and without punctuation or articles.
fn squad_words(text: &str) -> Vec<String> {
    let plain = text.to_lowercase().replace(|letter: char| letter.is_ascii_punctuation(), "");
    plain.split_whitespace().filter(|word| !["a", "an", "the"].contains(word)).map(String::from).collect()
}

/// Runs of letters and digits, in any script.
fn rouge_words(text: &str) -> Vec<String> {
    text.to_lowercase()
        .split(|letter: char| !letter.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .map(String::from)
        .collect()
}

fn f_measure(common: usize, left: &[String], right: &[String]) -> f64 {
    ratio(2.0 * common as f64, (left.len() + right.len()) as f64)
}

fn shared(left: &[String], right: &[String]) -> usize {
    let mut unmatched: Vec<&String> = right.iter().collect();
    left.iter()
        .filter_map(|word| Some(unmatched.swap_remove(unmatched.iter().position(|other| *other == word)?)))
        .count()
}

fn longest_common_subsequence(left: &[String], right: &[String]) -> usize {
    let mut lengths = vec![0; right.len() + 1];
    for word in left {
        let mut diagonal = 0;
        for (at, other) in right.iter().enumerate() {
            let length = if word == other { diagonal + 1 } else { lengths[at].max(lengths[at + 1]) };
            diagonal = std::mem::replace(&mut lengths[at + 1], length);
        }
    }
    lengths[right.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_are_scored_against_their_best_reference() {
        let score =
            |answer, references: &[&str]| scores(answer, &Vec::from_iter(references.iter().map(ToString::to_string)));
        assert_eq!(score(" The Nile.", &["a river", "nile"]), [1.0, 1.0, 2.0 / 3.0]);
        assert_eq!(score("red red green blue", &["blue red pink"]), [0.0, 4.0 / 7.0, 2.0 / 7.0]);
        assert_eq!(score("U.S.-led", &["us led"]), [0.0, 0.0, 0.4]);
        assert_eq!(score("", &["да"]), [0.0; 3]);
        assert_eq!(score("Да", &["да"]), [1.0; 3]);
    }

    #[test]
    fn an_answer_names_the_longest_class_that_it_starts_with() {
        let classes = ["not", "not sure", "A"].map(String::from);
        let named =
            ["Not sure.", " \"not\"", "a) it is", "nothing", "it is A"].map(|answer| named_class(answer, &classes));
        assert_eq!(named, [Some(1), Some(0), Some(2), None, None]);
    }
}
