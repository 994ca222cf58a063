//! The text of one-dimensional arrays.

/// The text between the braces, and whether bounds came before them. None if there are more dimensions.
pub(super) fn body(text: &[u8]) -> Option<(&[u8], bool)> {
    let start = memchr::memchr(b'{', text)?;
    let body = text[start + 1..].strip_suffix(b"}")?;
    (!body.starts_with(b"{")).then_some((body, start > 0))
}

/// Calls `each` with every element of a [`body`], unquoted. `None` is SQL's NULL.
pub(super) fn for_each_element(
    mut body: &[u8],
    delimiter: u8,
    unquoted: &mut Vec<u8>,
    mut each: impl FnMut(Option<&[u8]>) -> Option<()>,
) -> Option<()> {
    while !body.is_empty() {
        if let Some(mut rest) = body.strip_prefix(b"\"") {
            unquoted.clear();
            loop {
                unquoted.extend_from_slice(rest.split_off(..memchr::memchr2(b'"', b'\\', rest)?)?);
                match rest.split_off_first()? {
                    b'"' => break,
                    _ => unquoted.push(*rest.split_off_first()?),
                }
            }
            each(Some(unquoted))?;
            body = rest;
        } else {
            let element = body.split_off(..memchr::memchr(delimiter, body).unwrap_or(body.len()))?;
            each((element != b"NULL").then_some(element))?;
        }
        body.split_off_first();
    }
    Some(())
}

/// Quotes the element that runs from `start` to the end of `out`, if `array_out` would.
pub(super) fn quote_last_element(out: &mut Vec<u8>, start: usize, delimiter: u8) {
    let element = &out[start..];
    let special = |byte: &u8| *byte == delimiter || b"\"\\{} \t\n\r\x0b\x0c".contains(byte);
    if element.is_empty() || element.eq_ignore_ascii_case(b"null") || element.iter().any(special) {
        let element = out.split_off(start);
        out.push(b'"');
        for byte in element {
            if matches!(byte, b'"' | b'\\') {
                out.push(b'\\');
            }
            out.push(byte);
        }
        out.push(b'"');
    }
}
