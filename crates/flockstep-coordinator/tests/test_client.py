"""A `grpcio` client against `flockstep coordinator`.

Its messages are built from the table below, not from the server's proto file, so a change to the
wire format fails here.
"""

import contextlib
import ctypes
import hmac
import json
import os
import select
import signal
import subprocess
import time
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

BINARY = os.environ.get("TEST_FLOCKSTEP", str(Path(__file__).parents[3] / "target/debug/flockstep"))
PATIENCE_SECONDS = 60
# With these, a server ends with the tests even if they are killed.
LIBC, PR_SET_PDEATHSIG = ctypes.CDLL(None), 1

SERVICE = "distributed.Coordinator"
# The fields of each call's request and response, numbered from 1.
CALLS = {
    "RegisterWorker": (["string worker_id", "string address"], ["int32 rank", "string[] peers"]),
    "UnregisterWorker": (["string worker_id"], []),
    "Heartbeat": (["string worker_id"], ["string status"]),
    "StartCheckpoint": (["int64 epoch", "string path"], ["string checkpoint_id"]),
    "EndCheckpoint": (["string worker_id", "int64 epoch", "string checkpoint_id"], []),
}


def message_pool():
    file = descriptor_pb2.FileDescriptorProto(
        name="c.proto", package="distributed", syntax="proto3"
    )
    for call, sides in CALLS.items():
        for side, fields in zip(["Request", "Response"], sides, strict=True):
            message = file.message_type.add(name=call + side)
            for number, (kind, name) in enumerate(map(str.split, fields), start=1):
                label = "LABEL_REPEATED" if kind.endswith("[]") else "LABEL_OPTIONAL"
                kind = f"TYPE_{kind.removesuffix('[]').upper()}"
                message.field.add(name=name, number=number, type=kind, label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


POOL = message_pool()


def descriptors(call):
    names = [f"distributed.{call}Request", f"distributed.{call}Response"]
    return [POOL.FindMessageTypeByName(name) for name in names]


class Client:
    def __init__(self, process, address, channel):
        self.process, self.address, self.channel = process, address, channel

    def call(self, name, metadata=(), **fields):
        request, response = map(message_factory.GetMessageClass, descriptors(name))
        path = f"/{SERVICE}/{name}"
        method = self.channel.unary_unary(path, request.SerializeToString, response.FromString)
        return method(request(**fields), metadata=metadata, timeout=PATIENCE_SECONDS)

    def register(self, *workers):
        for worker in workers:
            reply = self.call("RegisterWorker", worker_id=worker, address=f"{worker}:1")
        return reply.rank, list(reply.peers)

    def end(self, worker):
        return self.call("EndCheckpoint", worker_id=worker, epoch=3, checkpoint_id="ckpt-3")

    def status(self):
        command = [BINARY, "status", self.address, "--json"]
        return json.loads(subprocess.check_output(command, timeout=PATIENCE_SECONDS))["coordinator"]


@contextlib.contextmanager
def serve(timeout="1h", flags=()):
    command = [BINARY, "coordinator", "--listen", "127.0.0.1:0", "--heartbeat-timeout", timeout]
    with subprocess.Popen(
        [*command, *flags],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: LIBC.prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    ) as process:
        try:
            assert select.select([process.stdout], [], [], PATIENCE_SECONDS)[0], "it says nothing"
            words, _, address = process.stdout.readline().strip().rpartition(" ")
            assert words == "listening on"
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                yield Client(process, address, channel)
        finally:
            process.kill()


@pytest.fixture
def client():
    with serve() as client:
        yield client


@contextlib.contextmanager
def refused(code, words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code
    assert words in caught.value.details()


def test_workers_register_beat_and_leave(client):
    assert client.register("z") == (0, ["z:1"])
    assert client.register("y", "x") == (2, ["z:1", "y:1", "x:1"])
    assert client.call("Heartbeat", worker_id="y").status == "OK"
    client.call("UnregisterWorker", worker_id="y")
    with refused(StatusCode.NOT_FOUND, "`y` is not registered"):
        client.call("Heartbeat", worker_id="y")
    assert client.register("y") == (3, ["z:1", "x:1", "y:1"])
    members = [(one["id"], one["rank"], one["address"]) for one in client.status()["members"]]
    assert members == [("z", 0, "z:1"), ("x", 2, "x:1"), ("y", 3, "y:1")]


def test_a_checkpoint_is_complete_once_all_have_ended_it(client, tmp_path):
    def expected(state, done):
        workers = [{"id": "a", "rank": 0, "done": True}, {"id": "b", "rank": 1, "done": done}]
        return [{"id": "ckpt-3", "epoch": 3, "path": path, "workers": workers, "state": state}]

    path = str(tmp_path / "never-opened")
    client.register("a", "b")
    assert client.call("StartCheckpoint", epoch=3, path=path).checkpoint_id == "ckpt-3"
    client.register("late")
    client.end("a")
    client.end("late")
    assert client.status()["checkpoints"] == expected("in_progress", False)
    client.end("b")
    assert client.status()["checkpoints"] == expected("complete", True)
    assert list(tmp_path.iterdir()) == []


def test_refusals_have_their_codes_and_change_nothing(client):
    client.register("a")
    client.call("StartCheckpoint", epoch=3, path="/" + "é" * 2000)
    before = client.status()["checkpoints"]
    end = {"worker_id": "a", "epoch": 3, "checkpoint_id": "ckpt-3"}
    refusals = {
        StatusCode.INVALID_ARGUMENT: [
            ("RegisterWorker", {"address": "b:1"}, "worker_id is empty"),
            ("RegisterWorker", {"worker_id": "b" * 257}, "the limit is 256"),
            ("RegisterWorker", {"worker_id": "b\n"}, "control character"),
            ("UnregisterWorker", {}, "worker_id is empty"),
            ("Heartbeat", {}, "worker_id is empty"),
            ("StartCheckpoint", {"epoch": 2**31}, "2147483648 does not fit"),
            ("StartCheckpoint", {"epoch": -(2**31) - 1}, "-2147483649 does not fit"),
            ("EndCheckpoint", end | {"worker_id": ""}, "worker_id is empty"),
            ("EndCheckpoint", end | {"checkpoint_id": ""}, "checkpoint_id is empty"),
            ("EndCheckpoint", end | {"epoch": 2**31}, "does not fit"),
            ("EndCheckpoint", end | {"epoch": 4}, "of epoch 3, not 4"),
        ],
        StatusCode.ALREADY_EXISTS: [
            ("RegisterWorker", {"worker_id": "a"}, "`a` is already registered"),
            ("StartCheckpoint", {"epoch": 3, "path": "/other"}, "another path, `/éé"),
        ],
        StatusCode.NOT_FOUND: [
            ("UnregisterWorker", {"worker_id": "b"}, "`b` is not registered"),
            ("Heartbeat", {"worker_id": "b"}, "`b` is not registered"),
            ("EndCheckpoint", end | {"checkpoint_id": "ckpt-4"}, "`ckpt-4` is not known"),
        ],
        StatusCode.FAILED_PRECONDITION: [
            ("EndCheckpoint", end | {"worker_id": "b"}, "no part in checkpoint `ckpt-3`"),
        ],
        StatusCode.OUT_OF_RANGE: [("StartCheckpoint", {"path": "x" * 70_000}, "65536")],
    }
    for code, cases in refusals.items():
        for call, fields, words in cases:
            with refused(code, words):
                client.call(call, **fields)
    assert client.status()["checkpoints"] == before
    assert client.register("b") == (1, ["a:1", "b:1"])


def test_a_silent_worker_is_evicted_and_its_checkpoint_aborted():
    def beat_until_the_abort():
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            client.call("Heartbeat", worker_id="alive")
            client.end("alive")
            time.sleep(0.05)

    with serve(timeout="2s") as client:
        client.register("alive", "silent")
        client.call("StartCheckpoint", epoch=3, path="/p")
        with refused(StatusCode.ABORTED, "`silent` was evicted"):
            beat_until_the_abort()
        with refused(StatusCode.NOT_FOUND, "after 2s without a heartbeat"):
            client.call("Heartbeat", worker_id="silent")
        assert client.register("silent") == (2, ["alive:1", "silent:1"])
        [checkpoint] = client.status()["checkpoints"]
        assert checkpoint["state"] == "aborted"
        assert checkpoint["reason"] == "worker `silent` was evicted"
        assert [worker["done"] for worker in checkpoint["workers"]] == [True, False]


def test_health_is_serving_until_a_graceful_stop(client):
    health = HealthStub(client.channel)
    for service in ["", SERVICE]:
        reply = health.Check(HealthCheckRequest(service=service), timeout=PATIENCE_SECONDS)
        assert reply.status == HealthCheckResponse.SERVING
    with refused(StatusCode.NOT_FOUND, SERVICE):
        health.Check(HealthCheckRequest(service="other"), timeout=PATIENCE_SECONDS)
    watch = health.Watch(HealthCheckRequest(service=SERVICE), timeout=PATIENCE_SECONDS)
    assert next(watch).status == HealthCheckResponse.SERVING
    client.process.terminate()
    assert [reply.status for reply in watch] == [HealthCheckResponse.NOT_SERVING]
    assert client.process.wait(PATIENCE_SECONDS) == 0


def test_reflection_describes_the_wire_format(client):
    def shape(message):
        fields = [(one.name, one.number, one.type, one.is_repeated) for one in message.fields]
        return message.full_name, fields

    database = ProtoReflectionDescriptorDatabase(client.channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    service = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE)
    served = {one.name: [shape(one.input_type), shape(one.output_type)] for one in service.methods}
    assert served == {call: list(map(shape, descriptors(call))) for call in CALLS}


def credentials(folder):
    subprocess.run([BINARY, "credentials", folder], check=True, timeout=PATIENCE_SECONDS)
    return {path.name: path.read_bytes().strip() for path in folder.iterdir()}


def test_with_tls_a_client_needs_the_certificate_and_the_secret(tmp_path):
    ours, theirs = credentials(tmp_path / "ours"), credentials(tmp_path / "theirs")

    def register(shown, secret):
        tls = grpc.ssl_channel_credentials(ours["ca.pem"], *map(shown.get, ["key.pem", "cert.pem"]))
        if secret:
            token = grpc.access_token_call_credentials(secret.decode())
            tls = grpc.composite_channel_credentials(tls, token)
        with grpc.secure_channel(plain.address, tls, [("grpc.enable_http_proxy", 0)]) as channel:
            return Client(plain.process, plain.address, channel).register("a")

    with serve(flags=["--credentials", tmp_path / "ours"]) as plain:
        with refused(StatusCode.UNAVAILABLE, ""):
            plain.register("a")
        for shown in [{}, theirs]:
            with refused(StatusCode.UNAVAILABLE, ""):
                register(shown, ours["secret"])
        with refused(StatusCode.UNAUTHENTICATED, "Bearer"):
            register(ours, None)
        with refused(StatusCode.UNAUTHENTICATED, "not the run's secret"):
            register(ours, theirs["secret"])
        assert register(ours, ours["secret"]) == (0, ["a:1"])


def test_without_tls_a_client_answers_a_challenge(tmp_path):
    secret = credentials(tmp_path)["secret"]
    with serve(flags=["--secret-file", tmp_path / "secret"]) as client:
        with pytest.raises(grpc.RpcError) as caught:
            client.register("a")
        challenge = dict(caught.value.trailing_metadata())["flockstep-challenge"]

        def register(key):
            proof = hmac.new(key, f"flockstep-grpc:{challenge}".encode(), "sha256").hexdigest()
            return client.call("RegisterWorker", [("flockstep-proof", proof)], worker_id="a")

        with refused(StatusCode.UNAUTHENTICATED, "another secret"):
            register(b"a guess")
        assert register(secret).rank == 0
