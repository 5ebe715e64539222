//! Every integration test, in one program so that it is linked once.

mod allternit;
mod author;
mod calls;
mod clarkos;
mod cli;
mod console;
mod containment;
mod cortex;
mod dsh;
mod embedding;
mod grants;
mod http;
mod install;
mod loading;
mod mcp;
mod network;
mod registry;
mod remote;
mod rpc;
mod schemas;
mod state;
mod support;
mod timps;
mod together;
mod values;
