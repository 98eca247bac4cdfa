//! `show --format csv`, which is safe to open in a spreadsheet.

use crate::inspect::decode::Datum;
use crate::inspect::print::columns::{COLUMNS, Type};
use crate::inspect::print::to_safe_json;
use crate::proto::text::{printable, rfc3339};

/// With the full-width forms, which some spreadsheets take too.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '\u{ff1d}', '\u{ff0b}', '\u{ff0d}', '\u{ff20}'];

pub fn header() -> String {
    COLUMNS.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(",") + "\n"
}

pub fn line(row: &[Datum]) -> String {
    let cell = |(value, (_, kind)): (&Datum, &(&str, Type))| match (value, value.as_str(), kind) {
        (Datum::Null, ..) => String::new(),
        (_, Some(text), _) => text_cell(text),
        (Datum::Signed(time), _, Type::Time) => rfc3339(*time),
        (Datum::List(_), ..) => text_cell(&to_safe_json(value)),
        _ => to_safe_json(value),
    };
    row.iter().zip(COLUMNS.iter()).map(cell).collect::<Vec<_>>().join(",")
}

/// An apostrophe makes a cell text. Where lists are written with semicolons, each of those may start a cell too.
fn text_cell(text: &str) -> String {
    let defused = |piece: &str| {
        let start = piece.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '"');
        format!("{}{piece}", if start.starts_with(FORMULA_STARTS) || piece.starts_with('\'') { "'" } else { "" })
    };
    let text: String = printable(text).split_inclusive(';').map(defused).collect();
    if text.contains([',', ';', '"', ' ']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}
