//! Changes the default locale of an isolate that is running already.

use deno_core::v8;

unsafe extern "C" {
    /// `v8::Isolate::LocaleConfigurationChangeNotification()`, for which the `v8` crate has no binding.
    #[link_name = "_ZN2v87Isolate37LocaleConfigurationChangeNotificationEv"]
    fn notify_locale_change(isolate: v8::UnsafeRawIsolatePtr);
}

/// Makes `identifier` ICU's default locale, and clears the one that `isolate` has cached.
pub(crate) fn set_default_locale(isolate: &mut v8::Isolate, identifier: &str) {
    v8::icu::set_default_locale(identifier);
    // SAFETY: the member function takes only `this`, which is a live isolate that this thread has entered.
    unsafe { notify_locale_change(isolate.as_raw_isolate_ptr()) }
}
