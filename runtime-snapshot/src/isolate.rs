//! A cell's main isolate, and those of its Workers.

use std::rc::Rc;
use std::sync::Arc;

use deno_core::url::Url;
use deno_core::{CompiledWasmModuleStore, JsRuntime, ModuleLoader, SharedArrayBufferStore, v8};
use deno_resolver::npm::{ByonmInNpmPackageChecker, ByonmNpmResolver, ByonmNpmResolverCreateOptions};
use deno_runtime::deno_fs::FileSystemRc;
use deno_runtime::deno_node::{NodeExtInitServices, NodeRequireLoader};
use deno_runtime::deno_permissions::PermissionsContainer;
use deno_runtime::deno_tls::RootCertStoreProvider;
use deno_runtime::deno_web::{BlobStore, InMemoryBroadcastChannel};
use deno_runtime::ops::worker_host::CreateWebWorkerCb;
use deno_runtime::web_worker::{WebWorker, WebWorkerOptions, WebWorkerServiceOptions};
use deno_runtime::worker::{MainWorker, WorkerOptions, WorkerServiceOptions};
use deno_runtime::{BootstrapOptions, FeatureChecker, UNSTABLE_FEATURES, WorkerExecutionMode, colors};
use node_resolver::cache::NodeResolutionSys;
use node_resolver::{DenoIsBuiltInNodeModuleChecker, NodeResolverOptions, PackageJsonResolver};
use sys_traits::impls::RealSys;

use crate::ops::{self, Cell};
use crate::system::{SYSTEM, System};

/// What Node's packages expect of a runtime, and Deno still calls unstable.
const FEATURES: [&str; 3] = ["net", "worker-options", "unsafe-proto"];

/// Node's module resolution, over `node_modules` directories as they are.
pub type NodeResolver = node_resolver::NodeResolver<
    ByonmInNpmPackageChecker,
    DenoIsBuiltInNodeModuleChecker,
    ByonmNpmResolver<RealSys>,
    RealSys,
>;

/// A resolver that reads `package.json` files through `packages`.
pub fn node_resolver(packages: Arc<PackageJsonResolver<RealSys>>) -> NodeResolver {
    let sys = || NodeResolutionSys::new(RealSys, None);
    let npm = ByonmNpmResolver::new(ByonmNpmResolverCreateOptions {
        root_node_modules_dir: None,
        search_stop_dir: None,
        sys: sys(),
        pkg_json_resolver: Arc::clone(&packages),
    });
    let options = NodeResolverOptions::default();
    NodeResolver::new(ByonmInNpmPackageChecker, DenoIsBuiltInNodeModuleChecker, npm, packages, sys(), options)
}

/// What [`build`](crate::build) made.
#[derive(Clone, Copy)]
pub struct Snapshot {
    /// V8's startup snapshot.
    pub heap: &'static [u8],
    /// Deno's scripts that are not in it, by specifier.
    pub scripts: &'static [(&'static str, &'static str)],
    /// Likewise its modules.
    pub modules: &'static [(&'static str, &'static str)],
}

type Loaders = (Rc<dyn ModuleLoader>, Rc<dyn NodeRequireLoader>);

/// What the program supplies to each of its isolates.
pub struct Parts {
    /// Where they start from.
    pub snapshot: Snapshot,
    /// What the ops call.
    pub cell: &'static dyn Cell,
    /// What the ops that describe the system call.
    pub system: &'static dyn System,
    /// Makes an isolate's loaders, for `import` and for `require`. Blobs are for Workers' sources.
    pub loaders: fn(Arc<BlobStore>) -> Loaders,
    /// Every file operation goes through this.
    pub fs: FileSystemRc,
    /// Reads `package.json` files for `require`.
    pub packages: Arc<PackageJsonResolver<RealSys>>,
    /// The certificates that TLS trusts.
    pub roots: Arc<dyn RootCertStoreProvider>,
    /// Resolves and compiles CommonJS modules.
    pub require: &'static dyn crate::RequireHost,
    /// The limits of a new isolate's heap.
    pub heap: fn() -> v8::CreateParams,
    /// Finishes a Worker's isolate before its code runs.
    pub start_worker: fn(&mut JsRuntime),
}

/// What the isolates of one cell have in common.
struct Family {
    parts: Parts,
    blobs: Arc<BlobStore>,
    broadcast: InMemoryBroadcastChannel,
    buffers: SharedArrayBufferStore,
    wasm: CompiledWasmModuleStore,
    features: Arc<FeatureChecker>,
    bootstrap: BootstrapOptions,
}

type NodeServices = NodeExtInitServices<ByonmInNpmPackageChecker, ByonmNpmResolver<RealSys>, RealSys>;

impl Family {
    fn loaders(&self) -> (Rc<dyn ModuleLoader>, Option<NodeServices>) {
        let (module_loader, node_require_loader) = (self.parts.loaders)(Arc::clone(&self.blobs));
        let pkg_json_resolver = Arc::clone(&self.parts.packages);
        let node_resolver = Arc::new(node_resolver(Arc::clone(&pkg_json_resolver)));
        (module_loader, Some(NodeServices { node_require_loader, node_resolver, pkg_json_resolver, sys: RealSys }))
    }

    fn worker_maker(self: Arc<Self>) -> Arc<CreateWebWorkerCb> {
        Arc::new(move |args| {
            let (module_loader, node_services) = self.loaders();
            let services = WebWorkerServiceOptions {
                blob_store: self.blobs.clone(),
                broadcast_channel: self.broadcast.clone(),
                deno_rt_native_addon_loader: None,
                compiled_wasm_module_store: Some(self.wasm.clone()),
                feature_checker: Arc::clone(&self.features),
                fs: Arc::clone(&self.parts.fs),
                main_inspector_session_tx: Default::default(),
                module_loader,
                node_services,
                npm_process_state_provider: None,
                permissions: args.permissions,
                root_cert_store_provider: Some(Arc::clone(&self.parts.roots)),
                shared_array_buffer_store: Some(self.buffers.clone()),
                bundle_provider: None,
            };
            let options = WebWorkerOptions {
                name: args.name,
                worker_id: args.worker_id,
                bootstrap: BootstrapOptions {
                    location: Some(args.main_module.clone()),
                    mode: WorkerExecutionMode::Worker,
                    close_on_idle: args.close_on_idle,
                    ..self.bootstrap.clone()
                },
                main_module: args.main_module,
                extensions: vec![ops::extension()],
                startup_snapshot: Some(self.parts.snapshot.heap),
                residual_lazy_js_sources: self.parts.snapshot.scripts,
                residual_lazy_esm_sources: self.parts.snapshot.modules,
                unsafely_ignore_certificate_errors: None,
                create_params: Some((self.parts.heap)()),
                seed: None,
                create_web_worker_cb: Arc::clone(&self).worker_maker(),
                format_js_error_fn: None,
                worker_type: args.worker_type,
                cache_storage_dir: None,
                stdio: Default::default(),
                trace_ops: None,
                close_on_idle: args.close_on_idle,
                maybe_worker_metadata: args.maybe_worker_metadata,
                maybe_main_module_blob: args.maybe_main_module_blob,
                maybe_coverage_dir: None,
                maybe_cpu_prof_config: None,
                enable_raw_imports: false,
                enable_stack_trace_arg_in_ops: false,
                wait_for_debugger_on_start: false,
                wait_for_page_wait_for_debugger: false,
            };
            let (mut worker, handle) = WebWorker::bootstrap_from_options(services, options);
            (self.parts.start_worker)(&mut worker.js_runtime);
            (worker, handle)
        })
    }
}

/// Starts the main isolate. It needs a tokio runtime to be current, and uses none of its drivers.
pub fn main_worker(parts: Parts, permissions: PermissionsContainer) -> MainWorker {
    ops::CELL.get_or_init(|| parts.cell);
    crate::require::HOST.get_or_init(|| parts.require);
    SYSTEM.get_or_init(|| parts.system);
    let mut features = FeatureChecker::default();
    FEATURES.into_iter().for_each(|name| features.enable_feature(name));
    // The default ends the process. The APIs that ask are not exposed, and check permissions besides.
    features.set_exit_cb(Box::new(|_, _| {}));
    let bootstrap = BootstrapOptions {
        unstable_features: UNSTABLE_FEATURES.iter().filter(|f| FEATURES.contains(&f.name)).map(|f| f.id).collect(),
        color_level: colors::ColorLevel::None,
        user_agent: concat!("plugcell/", env!("CARGO_PKG_VERSION")).to_owned(),
        deno_version: "2.9.0".to_owned(),
        has_node_modules_dir: true,
        argv0: Some("node".to_owned()),
        ..BootstrapOptions::default()
    };
    colors::set_use_color(false);
    let family = Arc::new(Family {
        parts,
        blobs: Arc::default(),
        broadcast: InMemoryBroadcastChannel::default(),
        buffers: SharedArrayBufferStore::default(),
        wasm: CompiledWasmModuleStore::default(),
        features: Arc::new(features),
        bootstrap,
    });

    let (module_loader, node_services) = family.loaders();
    let services = WorkerServiceOptions {
        blob_store: family.blobs.clone(),
        broadcast_channel: family.broadcast.clone(),
        deno_rt_native_addon_loader: None,
        feature_checker: Arc::clone(&family.features),
        fs: Arc::clone(&family.parts.fs),
        module_loader,
        node_services,
        npm_process_state_provider: None,
        permissions,
        root_cert_store_provider: Some(Arc::clone(&family.parts.roots)),
        fetch_dns_resolver: Default::default(),
        shared_array_buffer_store: Some(family.buffers.clone()),
        compiled_wasm_module_store: Some(family.wasm.clone()),
        v8_code_cache: None,
        bundle_provider: None,
    };
    let options = WorkerOptions {
        bootstrap: family.bootstrap.clone(),
        extensions: vec![ops::extension()],
        startup_snapshot: Some(family.parts.snapshot.heap),
        residual_lazy_js_sources: family.parts.snapshot.scripts,
        residual_lazy_esm_sources: family.parts.snapshot.modules,
        skip_op_registration: true,
        create_params: Some((family.parts.heap)()),
        create_web_worker_cb: Arc::clone(&family).worker_maker(),
        ..WorkerOptions::default()
    };
    // No plugin is the main module, so `import.meta.main` is false in each.
    let main_module = Url::parse("file:///plugcell").expect("a valid URL");
    MainWorker::bootstrap_from_options(&main_module, services, options)
}
