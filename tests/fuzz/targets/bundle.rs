#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| winseal_tests::parsers::bundle(bytes));
