// The modules that most plugins use, evaluated into the snapshot so that no cell has to.
//
// A lazy ES module that one of these pulls in must be named here too, or the snapshot keeps
// neither its code nor its source; the build or a test in `loading.rs` says which.
// `node:crypto` cannot be snapshotted, so the template evaluates it once cells ask for it.

import { core } from "ext:core/mod.js";
import "node:plugcell";
import "node:process";
import "node:module";
import "node:buffer";
import "node:events";
import "node:path";
import "node:os";
import "node:stream";
import "node:stream/promises";
import "node:fs";
import "node:fs/promises";
import "node:url";
import "plugcell:///runtime/fork.ts";
import "node:child_process";
import "node:util";

// What those pull in.
import "ext:deno_node/internal/event_target.mjs";
import "ext:deno_node/internal/fs/handle.ts";
import "ext:deno_node/internal/fs/utils.mjs";
import "ext:deno_node/internal/streams/compose.js";
import "ext:deno_node/internal/streams/duplexpair.js";
import "ext:deno_node/internal/streams/operators.js";
import "ext:deno_node/internal/streams/pipeline.js";
import "ext:deno_node/internal_binding/mod.ts";
import "node:_stream_duplex";
import "node:_stream_passthrough";
import "node:_stream_readable";
import "node:_stream_transform";
import "node:_stream_writable";
import "node:console";
import "node:path/posix";
import "node:path/win32";
import "node:timers";

// What `node:fs` loads with `createLazyLoader`. The build cannot tell when one of these is missing.
import "ext:deno_node/_fs/_fs_copy.ts";
import "ext:deno_node/_fs/_fs_dir.ts";
import "ext:deno_node/_fs/_fs_exists.ts";
import "ext:deno_node/_fs/_fs_glob.ts";
import "ext:deno_node/_fs/_fs_lutimes.ts";
import "ext:deno_node/_fs/_fs_read.ts";
import "ext:deno_node/_fs/_fs_readdir.ts";
import "ext:deno_node/internal/fs/promises.ts";
import "ext:deno_node/internal/fs/stat_utils.ts";
import "ext:deno_node/internal/fs/streams.mjs";
import "ext:deno_node/internal/streams/fast-utf8-stream.js";

// The globals `Lock` and `LockManager` load this in the same way.
import "ext:deno_web/locks.js";

core.loadExtScript("ext:deno_fetch/26_fetch.js");
