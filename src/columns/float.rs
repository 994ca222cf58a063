//! Prints floats as Postgres does with `extra_float_digits` above zero.

use std::fmt::LowerExp;
use std::io::Write;
use std::str::FromStr;

pub(super) trait Float: ryu::Float + LowerExp + FromStr + Into<f64> + PartialEq + Copy {
    const MANTISSA_BITS: i32;
    /// From this power of ten on, Postgres writes an exponent.
    const LEAST_SCIENTIFIC: i32;
}

impl Float for f32 {
    const MANTISSA_BITS: i32 = 24;
    const LEAST_SCIENTIFIC: i32 = 6;
}

impl Float for f64 {
    const MANTISSA_BITS: i32 = 53;
    const LEAST_SCIENTIFIC: i32 = 15;
}

pub(super) fn parse<F: Float>(text: &[u8]) -> Option<F> {
    std::str::from_utf8(text).ok()?.parse().ok()
}

pub(super) fn print<F: Float>(value: F, out: &mut Vec<u8>) {
    let wide: f64 = value.into();
    if wide.is_nan() {
        return out.extend_from_slice(b"NaN");
    }
    if wide.is_sign_negative() {
        out.push(b'-');
    }
    if wide.is_infinite() {
        return out.extend_from_slice(b"Infinity");
    }
    let mut buffer = ryu::Buffer::new();
    let shortest = buffer.format_finite(value).trim_start_matches('-');
    // In this range the two spell a number alike.
    if (1e-3..1e6).contains(&wide.abs()) {
        return out.extend_from_slice(shortest.strip_suffix(".0").unwrap_or(shortest).as_bytes());
    }
    let mut decimal = Decimal::parse(shortest);
    // Ryu accepts a decimal exactly halfway to the next float; Postgres's copy of it takes more digits.
    let mut places = decimal.digits.checked_ilog10().unwrap_or(0) as usize;
    while decimal.is_halfway::<F>(wide.abs()) {
        let longer = format!("{value:.places$e}");
        if longer.parse().ok() == Some(value) {
            decimal = Decimal::parse(&longer);
        }
        places += 1;
    }
    decimal.print(F::LEAST_SCIENTIFIC, out);
}

/// `digits` × 10^`exponent`, without trailing zeros.
struct Decimal {
    digits: u64,
    exponent: i32,
}

impl Decimal {
    fn parse(text: &str) -> Decimal {
        let (mantissa, exponent) = text.split_once('e').unwrap_or((text, "0"));
        let places = mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len() as i32);
        let mut exponent = exponent.parse().unwrap_or(0) - places;
        let mut digits = mantissa
            .bytes()
            .filter(u8::is_ascii_digit)
            .fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'));
        while digits != 0 && digits.is_multiple_of(10) {
            (digits, exponent) = (digits / 10, exponent + 1);
        }
        Decimal { digits, exponent: if digits == 0 { 0 } else { exponent } }
    }

    /// Only where floats are more than 1 apart can a midpoint be the shortest decimal. It is then an
    /// odd multiple of half their distance.
    fn is_halfway<F: Float>(&self, magnitude: f64) -> bool {
        let half_distance_power = (magnitude.to_bits() >> 52) as i32 - 1023 - F::MANTISSA_BITS;
        self.exponent >= 0
            && half_distance_power >= 0
            && self.digits.trailing_zeros() as i32 + self.exponent == half_distance_power
    }

    fn print(&self, least_scientific: i32, out: &mut Vec<u8>) {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(self.digits).as_bytes();
        let power = self.exponent + digits.len() as i32 - 1;
        let scientific = !(-4..least_scientific).contains(&power);
        let whole_digits = if scientific { 1 } else { power + 1 };
        let (whole, fraction) = digits.split_at((whole_digits.max(0) as usize).min(digits.len()));
        out.extend_from_slice(if whole.is_empty() { b"0" } else { whole });
        out.extend((whole.len() as i32..whole_digits).map(|_| b'0'));
        if !fraction.is_empty() {
            out.push(b'.');
            out.extend((whole_digits..0).map(|_| b'0'));
            out.extend_from_slice(fraction);
        }
        if scientific {
            write!(out, "e{power:+03}").expect("a Vec takes every write");
        }
    }
}
