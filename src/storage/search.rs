//! Finds the best matches without scoring every entry that has a common term.
//!
//! A term's contribution to an entry's BM25 score has an upper bound, which is small for a common term. Once enough
//! entries are known that score more than the sum of the commonest terms' bounds, an entry with only those terms
//! cannot be among the best. The result is the same as if all entries had been scored.

pub(super) mod terms;

use rusqlite::{Connection, Result};

/// FTS5's `k1`, plus one: the most that repeated occurrences can multiply a term's weight by.
const SATURATION: f64 = 2.2;
/// The first search scores about this many entries for each requested result.
const SAMPLE_FACTOR: u32 = 20;

struct WeightedTerm<'a> {
    phrase: &'a str,
    entry_count: u32,
    max_score: f64,
}

/// Returns `phrases` with their statistics, the rarest first.
fn weigh_terms<'a>(connection: &Connection, phrases: &'a [String]) -> Result<Vec<WeightedTerm<'a>>> {
    // An upper bound of the row count, so each `max_score` remains an upper bound.
    let row_count: f64 =
        connection.prepare_cached("SELECT ifnull(max(n), 0) FROM entries")?.query_row([], |row| row.get(0))?;
    let mut count_matches = connection.prepare_cached("SELECT count(*) FROM words WHERE words MATCH ?")?;
    let weigh_term = |phrase: &'a String| {
        let entry_count: u32 = count_matches.query_row([phrase], |row| row.get(0))?;
        let rarity = ((row_count - f64::from(entry_count) + 0.5) / (f64::from(entry_count) + 0.5)).ln();
        Ok(WeightedTerm { phrase, entry_count, max_score: SATURATION * rarity.max(1e-6) })
    };
    let mut terms = phrases.iter().map(weigh_term).collect::<Result<Vec<_>>>()?;
    terms.sort_by_key(|term| term.entry_count);
    Ok(terms)
}

/// Returns what `search` would find among all entries that match any of `phrases`.
///
/// `search` receives an optional FTS5 expression that narrows the entries to score. It returns the best
/// `result_count` of them, and the score of the last if it found that many.
pub(super) fn find_best<T>(
    connection: &Connection,
    phrases: &[String],
    result_count: u32,
    mut search: impl FnMut(Option<String>) -> Result<(T, Option<f64>)>,
) -> Result<T> {
    let terms = if phrases.len() > 1 { weigh_terms(connection, phrases)? } else { Vec::new() };
    let mut search_rarest = |count: usize| {
        let rare = (count < terms.len()).then(|| terms[..count].iter().map(|term| term.phrase).collect::<Vec<_>>());
        search(rare.map(|phrases| phrases.join(" OR ")))
    };
    let count_entries = |count: &usize| terms[..*count].iter().map(|term| u64::from(term.entry_count)).sum::<u64>();
    let sample_size = u64::from(result_count) * u64::from(SAMPLE_FACTOR);
    let sampled_count = (1..terms.len()).find(|count| count_entries(count) >= sample_size).unwrap_or(terms.len());

    let (results, last_score) = search_rarest(sampled_count)?;
    let can_skip_rest =
        |count: &usize| terms[*count..].iter().map(|term| term.max_score).sum::<f64>() < last_score.unwrap_or(0.0);
    let required_count = (sampled_count..terms.len()).find(can_skip_rest).unwrap_or(terms.len());
    if required_count == sampled_count { Ok(results) } else { Ok(search_rarest(required_count)?.0) }
}
