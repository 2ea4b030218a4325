"""S3 credentials are found as the AWS tools find them. One server on loopback is all of AWS."""

import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from flockstep import data
from flockstep._data import client

UNTIL = "2999-01-01T00:00:00Z"


def issued(key, token="Token"):
    return {"AccessKeyId": key, "SecretAccessKey": "secret", token: "token", "Expiration": UNTIL}


class Aws(BaseHTTPRequestHandler):
    def answer(self):
        signed = re.search(r"Credential=(\w+)/\d+/([\w-]+)/", self.headers["Authorization"] or "")
        form = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        if self.path.startswith("/bucket"):
            # The file says who asked for it.
            body = " ".join(signed.groups())
        elif action := re.search(r"Action=(\w+)", form):
            key = f"{action[1]}By{signed[1] if signed else ''}"
            body = "".join(f"<{k}>{v}</{k}>" for k, v in issued(key, "SessionToken").items())
            for tag in ("Credentials", f"{action[1]}Result", f"{action[1]}Response"):
                body = f"<{tag}>{body}</{tag}>"
        elif self.path.endswith(("/api/token", "/security-credentials/")):
            body = "name"
        else:
            body = json.dumps(issued(self.path.split("/")[1]) | {"Code": "Success"})
        self.send_response(206 if self.headers["Range"] else 200)
        self.send_header("Content-Length", len(body))
        self.send_header("Content-Range", f"bytes 0-{len(body) - 1}/{len(body)}")
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Thu, 01 Jan 2026 00:00:00 GMT")
        self.send_header("x-aws-ec2-metadata-token-ttl-seconds", 21600)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    do_GET = do_HEAD = do_PUT = do_POST = answer


@pytest.fixture
def aws(as_a_user, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Aws) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("HOME", str(tmp_path))
        (tmp_path / ".aws").mkdir()
        (tmp_path / "token").write_text("token")
        (tmp_path / "key.json").write_text(json.dumps(issued("made") | {"Version": 1}))
        (tmp_path / ".aws/credentials").write_text(
            "[stored]\r\naws_access_key_id = stored\r\naws_secret_access_key = secret\r\n"
        )
        (tmp_path / ".aws/config").write_text(
            "[profile stored]\nregion = eu-west-1\n"
            "[profile role]\nrole_arn = arn:aws:iam::1:role/a\nsource_profile = stored\n"
            "[profile program]\ncredential_process = cat key.json\n"
        )
        # The reader takes its variables when it starts, so each test has its own.
        monkeypatch.setattr(client, "_start_server", client._start_server.__wrapped__)
        yield url
        server.shutdown()


def signer():
    return data.Sharded("s3://bucket/a.txt", data.Lines(), cache=data.Cache("cache"), attempts=1)[0]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("ACCESS_KEY_ID=given SECRET_ACCESS_KEY=secret PROFILE=stored", "given eu-west-1"),
        ("PROFILE=stored", "stored eu-west-1"),
        ("PROFILE=role REGION=eu-north-1", "AssumeRoleBystored eu-north-1"),
        ("PROFILE=program", "made us-east-1"),
        ("ROLE_ARN=a WEB_IDENTITY_TOKEN_FILE=token", "AssumeRoleWithWebIdentityBy us-east-1"),
        ("CONTAINER_CREDENTIALS_FULL_URI={}/container", "container us-east-1"),
        ("", "latest us-east-1"),
    ],
)
def test_a_request_is_signed_by_what_the_aws_tools_would_find(
    aws, monkeypatch, variables, expected
):
    for name, value in (pair.split("=") for pair in variables.format(aws).split()):
        monkeypatch.setenv(f"AWS_{name}", value)
    assert signer() == expected


def test_without_credentials_the_ways_to_give_them_are_named(aws, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with pytest.raises(data.DataError, match="AWS_PROFILE"):
        signer()
