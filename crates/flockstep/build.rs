//! Generates the gRPC code of the control plane and of etcd's client, without a system `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let compile = |file| protox::compile([file], ["proto"]);
    tonic_prost_build::configure().compile_fds(compile("control.proto")?)?;
    Ok(tonic_prost_build::configure().build_server(false).compile_fds(compile("etcd.proto")?)?)
}
