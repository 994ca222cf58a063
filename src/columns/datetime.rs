//! Dates and timestamps as Postgres prints them under `DateStyle = ISO` and `TimeZone = UTC`.
//! Postgres's range is far wider than any calendar library's, hence the arithmetic here.

use super::Fit;
use super::numeric::parse_digits;
use crate::model::Time;

/// 0001-01-02 and 9999-12-31 in days since 1970: the range that every reader can hold in any time zone.
pub(super) const DAYS: std::ops::RangeInclusive<i64> = -719_161..=2_932_896;
pub(super) const MICROS: std::ops::RangeInclusive<i64> =
    *DAYS.start() * Time::MICROS_PER_DAY..=(*DAYS.end() + 1) * Time::MICROS_PER_DAY - 1;

const DAYS_PER_400_YEARS: i64 = 146_097;
/// From 0000-03-01 to 1970-01-01. Starting years in March puts the leap day last.
const DAYS_BEFORE_1970: i64 = 719_468;

pub(super) fn parse_date(text: &[u8]) -> Option<(i32, Fit)> {
    let (days, fit) = clamped(text, DAYS, ordinary_day(text).filter(|_| text.len() == 10))?;
    Some((days as i32, fit))
}

pub(super) fn parse_timestamp(text: &[u8]) -> Option<(i64, Fit)> {
    let ordinary = || Some(ordinary_day(text)? * Time::MICROS_PER_DAY + time_of_day(text.get(10..)?)?);
    clamped(text, MICROS, ordinary())
}

fn clamped(text: &[u8], range: std::ops::RangeInclusive<i64>, ordinary: Option<i64>) -> Option<(i64, Fit)> {
    match ordinary {
        Some(value) if range.contains(&value) => Some((value, Fit::Exact)),
        Some(_) => Some((*range.start(), Fit::Inexact)),
        None if text == b"-infinity" || text.ends_with(b" BC") => Some((*range.start(), Fit::Inexact)),
        None if text == b"infinity" || text.get(..5).and_then(parse_digits).is_some() => {
            Some((*range.end(), Fit::Inexact))
        }
        None => None,
    }
}

fn ordinary_day(text: &[u8]) -> Option<i64> {
    let [y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2] = *text.first_chunk()? else { return None };
    let (year, month, day) = (number(&[y1, y2, y3, y4])?, number(&[m1, m2])?, number(&[d1, d2])?);
    let (year, month) = if month < 3 { (year - 1, month + 9) } else { (year, month - 3) };
    Some(days_before_year(year) + (153 * month + 2) / 5 + day - 1 - DAYS_BEFORE_1970)
}

fn days_before_year(year: i64) -> i64 {
    year * 365 + year / 4 - year / 100 + year / 400
}

fn time_of_day(text: &[u8]) -> Option<i64> {
    let (&[b' ', h1, h2, b':', m1, m2, b':', s1, s2], rest) = text.split_first_chunk()? else { return None };
    let seconds = (number(&[h1, h2])? * 60 + number(&[m1, m2])?) * 60 + number(&[s1, s2])?;
    let micros = match rest.strip_suffix(b"+00").unwrap_or(rest) {
        [] => 0,
        [b'.', digits @ ..] => *[0, 100_000, 10_000, 1000, 100, 10, 1].get(digits.len())? * number(digits)?,
        _ => return None,
    };
    Some(seconds * 1_000_000 + micros)
}

fn number(digits: &[u8]) -> Option<i64> {
    parse_digits(digits).map(|value| value as i64)
}

/// Prints a day, and the microseconds into it if there is a `time`.
pub(super) fn print(days: i64, time: Option<i64>, zoned: bool, out: &mut Vec<u8>) {
    let (year, month, day) = civil(days);
    padded(if year > 0 { year } else { 1 - year }, 4, out);
    let two_digits =
        |separator, value: i64| [separator, b'0' + (value / 10) as u8, b'0' + (value % 10) as u8];
    out.extend_from_slice([two_digits(b'-', month), two_digits(b'-', day)].as_flattened());
    if let Some(micros) = time {
        let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
        let clock = [
            two_digits(b' ', seconds / 3600),
            two_digits(b':', seconds / 60 % 60),
            two_digits(b':', seconds % 60),
        ];
        out.extend_from_slice(clock.as_flattened());
        if fraction != 0 {
            out.push(b'.');
            padded(fraction, 6, out);
            while out.pop_if(|digit| *digit == b'0').is_some() {}
        }
    }
    if zoned {
        out.extend_from_slice(b"+00");
    }
    if year <= 0 {
        out.extend_from_slice(b" BC");
    }
}

fn civil(days: i64) -> (i64, i64, i64) {
    let days = days + DAYS_BEFORE_1970;
    let (cycle, day_of_cycle) = (days.div_euclid(DAYS_PER_400_YEARS), days.rem_euclid(DAYS_PER_400_YEARS));
    let mut year = day_of_cycle / 365;
    if days_before_year(year) > day_of_cycle {
        year -= 1;
    }
    let day_of_year = day_of_cycle - days_before_year(year);
    let month = (5 * day_of_year + 2) / 153;
    let (year, day) = (cycle * 400 + year, day_of_year - (153 * month + 2) / 5 + 1);
    if month < 10 { (year, month + 3, day) } else { (year + 1, month - 9, day) }
}

#[inline]
fn padded(mut value: i64, width: usize, out: &mut Vec<u8>) {
    let (mut digits, mut start) = ([b'0'; 20], 20);
    while value > 0 {
        start -= 1;
        (digits[start], value) = (b'0' + (value % 10) as u8, value / 10);
    }
    out.extend_from_slice(&digits[start.min(20 - width)..]);
}
