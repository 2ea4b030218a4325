//! Generates the gRPC code of the control plane, without a system `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["control.proto"], ["proto"])?;
    Ok(tonic_prost_build::configure().compile_fds(files)?)
}
