//! Entities from tags, by the rules of CoNLL's evaluation script, which seqeval follows by default.
//! They cover BIO, IOB1 and IOBES alike. BILOU is IOBES under other letters.

use std::ops::Range;

const OUTSIDE: &str = "O";

/// A tag's place in its entity, and the entity's type.
fn parts(tag: &str) -> Option<(char, &str)> {
    let place = match tag.chars().next()? {
        'L' => 'E',
        'U' => 'S',
        place => Some(place).filter(|place| "BIES".contains(*place))?,
    };
    match &tag[1..] {
        "" => Some((place, "")),
        rest => rest.strip_prefix(['-', '_']).map(|kind| (place, kind)),
    }
}

/// Whether these tags mark entities, unlike a plain set such as parts of speech.
pub fn marks_entities(tags: &[String]) -> bool {
    tags.iter().all(|tag| is_entity_tag(tag))
}

pub fn is_entity_tag(tag: &str) -> bool {
    tag == OUTSIDE || parts(tag).is_some()
}

/// Each entity's type and words.
pub fn entities<'a>(tags: impl IntoIterator<Item = &'a str>) -> Vec<(&'a str, Range<usize>)> {
    let (mut found, mut is_open) = (Vec::<(&str, Range<usize>)>::new(), false);
    for (word, tag) in tags.into_iter().map(parts).enumerate() {
        match (tag, found.last_mut()) {
            (Some(('I' | 'E', kind)), Some((open_kind, words))) if is_open && kind == *open_kind => words.end += 1,
            (Some((_, kind)), _) => found.push((kind, word..word + 1)),
            (None, _) => {}
        }
        is_open = matches!(tag, Some(('B' | 'I', _)));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entities_start_at_b_at_a_new_type_and_after_o() {
        let found = entities("I-a I-a B-a I-b O I-b B-c E-c I-c S-c".split(' '));
        assert_eq!(found, [("a", 0..2), ("a", 2..3), ("b", 3..4), ("b", 5..6), ("c", 6..8), ("c", 8..9), ("c", 9..10)]);
    }

    #[test]
    fn bilou_is_read_as_iobes() {
        assert_eq!(entities("B-a L-a U-a".split(' ')), [("a", 0..2), ("a", 2..3)]);
    }

    #[test]
    fn parts_of_speech_mark_no_entities() {
        assert!(marks_entities(&["O", "B-creative-work", "I"].map(String::from)));
        assert!(!marks_entities(&["IN", "SYM", "EX"].map(String::from)));
    }
}
