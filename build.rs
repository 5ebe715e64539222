//! Compiles `js/` into the startup snapshot, and into the modules that the program carries.

fn main() -> anyhow::Result<()> {
    // The first spares each start of the program from relocating V8, and each fork from copying the
    // result. The second lets the kernel map its code in huge pages.
    for argument in ["-no-pie", "-Wl,-z,max-page-size=0x200000"] {
        println!("cargo:rustc-link-arg={argument}");
    }
    // Native addons find Node-API, and the part of libuv that Deno implements, among the program's dynamic symbols.
    for pattern in ["napi_*", "node_api_*", "node_module_register", "uv_*"] {
        println!("cargo:rustc-link-arg-bins=-Wl,--export-dynamic-symbol={pattern}");
    }
    let output_directory = std::env::var("OUT_DIR")?;
    plugcell_runtime_snapshot::build("js".as_ref(), output_directory.as_ref())
}
