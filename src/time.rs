//! Timestamps as the store and the events write them.

/// The current time, as RFC 3339 text in UTC.
pub(crate) fn format_now() -> String {
    chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, true)
}
