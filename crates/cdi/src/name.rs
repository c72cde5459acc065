//! Names of kinds, devices and spec files.

/// `vendor/class=device`: the ID by which a container asks for a device.
pub fn qualified_name(kind: &str, device: &str) -> String {
    format!("{kind}={device}")
}

/// The conventional name, without extension, of a kind's only spec file.
pub fn spec_name(kind: &str) -> String {
    kind.replace('/', "-")
}

/// The conventional name, without extension, of one of a kind's many spec files.
pub fn transient_name(kind: &str, id: &str) -> String {
    format!("{}_{}", spec_name(kind), id.replace('/', "_"))
}

pub(crate) fn is_kind(kind: &str) -> bool {
    // Runtimes built before July 2026 panic on a one-character vendor or class.
    let is_part = |part: &str, limit| {
        (2..=limit).contains(&part.len())
            && part.starts_with(|c: char| c.is_ascii_alphabetic())
            && is_word(part, "_.-")
    };
    kind.split_once('/').is_some_and(|(vendor, class)| is_part(vendor, 253) && is_part(class, 63))
}

pub(crate) fn is_device_name(name: &str) -> bool {
    is_word(name, "_.:-")
}

/// Kubernetes' rule: an optional DNS subdomain and `/`, then a name of at most 63 characters.
pub(crate) fn is_annotation_key(key: &str) -> bool {
    let is_subdomain = |text: &str| text.len() <= 253 && text.split('.').all(|label| is_word(label, "-"));
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_subdomain) && name.len() <= 63 && is_word(name, "_.-")
}

/// Letters and digits, with `inner` characters anywhere but at the ends.
fn is_word(text: &str, inner: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(plain) && text.ends_with(plain) && text.chars().all(|c| plain(c) || inner.contains(c))
}
