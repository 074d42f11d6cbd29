//! Tokenising each distinct word once, for a tokenizer whose tokens never reach across a space between two words.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::Result;
use compact_str::CompactString;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

use super::Tokenizer;

const MOST_WORDS: usize = 1 << 18;

/// What each of rayon's threads has met.
pub struct Words(Vec<Mutex<HashMap<CompactString, Box<[u32]>>>>);

impl Words {
    /// `None` unless it is known to be such a tokenizer: BERT's, or GPT-2's.
    pub(super) fn of(tokenizer: &tokenizers::Tokenizer) -> Option<Self> {
        let cuts_at_spaces = match (tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer()?) {
            (None | Some(NormalizerWrapper::BertNormalizer(_)), PreTokenizerWrapper::BertPreTokenizer(_)) => true,
            (None, PreTokenizerWrapper::ByteLevel(bytes)) => bytes.use_regex,
            _ => false,
        };
        let are_added_plain =
            tokenizer.get_added_tokens_decoder().values().all(|token| !token.rstrip && !token.content.contains(' '));
        (cuts_at_spaces && are_added_plain)
            .then(|| Self((0..rayon::current_num_threads()).map(|_| Mutex::default()).collect()))
    }

    /// Without the model's start and separator tokens.
    pub fn ids(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        let mut known = self.0[rayon::current_thread_index().unwrap_or(0)].lock().expect("no thread failed");
        let is_gap = |&at: &usize| matches!(text.as_bytes()[at - 1..=at + 1], [before, b' ', after] if before.is_ascii_graphic() && after.is_ascii_graphic());
        let (mut ids, mut start) = (Vec::new(), 0);
        for end in (1..text.len().saturating_sub(1)).filter(is_gap).chain([text.len()]) {
            let word = &text[std::mem::replace(&mut start, end)..end];
            if let Some(own) = known.get(word) {
                ids.extend(own);
                continue;
            }
            let encoding = tokenizer.encode(word, false)?;
            ids.extend(encoding.get_ids());
            if known.len() < MOST_WORDS {
                known.insert(word.into(), encoding.get_ids().into());
            }
        }
        Ok(ids)
    }
}
