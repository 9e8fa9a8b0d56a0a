"""Who gets in, on a server with authentication and TLS."""

import base64
import contextlib
import datetime
import ipaddress
import os
import shutil
import ssl
import time
from http.client import HTTPSConnection

import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from pie_client import ParsedPrivateKey, PieClient
from websockets.exceptions import ConnectionClosed, InvalidStatus

from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from tests.engine.api.pie.support import arguments
from tests.support import PATIENCE, SAMPLES, cli, in_main, wait_until
from tests.workbench.server.pie.support import (
    SMALL,
    Bare,
    connected,
    launch,
    response,
    statuses,
    story,
    waiting,
)
from tests.workbench.server.support import Server, remote
from workbench.cli.main import main
from workbench.server import users

KINDS = {
    "ed25519": ed25519.Ed25519PrivateKey.generate,
    "rsa": lambda: rsa.generate_private_key(65537, 2048),
    "p256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "p384": lambda: ec.generate_private_key(ec.SECP384R1()),
}
OTHERS = {
    "bo": KINDS["ed25519"],
    "short": lambda: rsa.generate_private_key(65537, 1024),
    "p521": lambda: ec.generate_private_key(ec.SECP521R1()),
}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name, generate in (KINDS | OTHERS).items():
        key = generate()
        (folder / name).write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
        form = (
            (Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
            if name == "rsa"
            else (Encoding.OpenSSH, PublicFormat.OpenSSH)
        )
        (folder / f"{name}.pub").write_bytes(key.public_key().public_bytes(*form))
    return folder


@pytest.fixture(scope="module")
def certificate(keys):
    key, now, day = KINDS["p256"](), datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    name = x509.Name.from_rfc4514_string("CN=test")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    signed = builder.add_extension(names, False).sign(key, hashes.SHA256())
    (keys / "tls.key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    (path := keys / "tls.pem").write_bytes(signed.public_bytes(Encoding.PEM))
    return path


@pytest.fixture(scope="module")
def server(home, tiny, keys, certificate):
    added = cli("users", "add", "ada", *(f"--key={keys / kind}.pub" for kind in KINDS))
    assert added.stdout == "ada: user, 4 public keys\n"
    users.add("bo", [keys / "bo.pub"], False)
    tls = "--tls-cert", certificate, "--tls-key", keys / "tls.key"
    with pytest.MonkeyPatch.context() as patch, Server("--model", tiny, "--auth", *tls, *SMALL) as server:
        patch.setenv("SSL_CERT_FILE", str(certificate))
        server.secret = (users.path().parent / f"127.0.0.1-{server.port}.secret").read_text()
        yield server


def key(path):
    return ParsedPrivateKey.from_file(path)


def link(url, **target):
    with remote(url, **target) as client:
        client.ask(commands.ReadStore("key"))
        return client.links[0][:2]


@pytest.mark.parametrize("kind", KINDS)
async def test_each_type_of_key_logs_in_with_both_protocols(server, keys, kind):
    async with connected(server.url, "ada", key(keys / kind)) as client:
        assert await story(await launch(client, "return 'in'")) == [("Completed", "in")]
    assert link(server.url, user="ada", key=keys / kind) == ("ada", False)


@pytest.mark.parametrize(
    ("user", "reason"), [("ada", "fits none of the keys"), ("eve", "no user 'eve'"), ("internal", "no user")]
)
async def test_a_wrong_key_or_name_ends_the_session(server, keys, user, reason):
    async with PieClient(server.url) as client:
        with pytest.raises(Exception, match=reason):
            await client.authenticate(user, key(keys / "bo"))
        await client.ws.wait_closed()
    with pytest.raises(EngineError, match=reason):
        link(server.url, user=user, key=keys / "bo")


def test_a_challenge_is_fresh_and_is_no_login(server, keys):
    with Bare(server.url) as first, Bare(server.url) as second:
        challenge = base64.b64decode(first.ask("identification", username="bo")["result"])
        assert len(challenge) == 48
        assert first.ask("ping") == response(1, "Log in first: this server requires authentication.", False)
        with pytest.raises(ConnectionClosed):
            first.receive()
        second.ask("identification", username="bo")
        signature = base64.b64encode(key(keys / "bo").sign(challenge)).decode()
        assert not second.ask("signature", signature=signature)["successful"]
    with pytest.raises(EngineError, match="wants a login"):
        link(server.url, user="ada")


def test_only_a_true_and_current_token_logs_in(server, old_client):
    good, secret = cli("users", "token", "ada").stdout.strip(), users.read()["ada"].secret
    claims = {"sub": "ada", "role": "Admin", "exp": int(time.time()) + 3600}
    users.add("gone", [], False)
    revoked = users.token("gone", 1)
    users.remove("gone")
    users.add("gone", [], False)
    bad = [
        users.token("ada", -1),
        revoked,
        jwt.encode(claims, users.read()["bo"].secret),
        jwt.encode(claims, None, "none"),
        jwt.encode({"sub": "ada", "role": "User"}, secret),
        "é.é.é",
    ]
    script = """
        assert 'Log in first' in await refusal(client.program_exists('0' * 64))
        assert 'Log in first' in await refusal(client.upload_program(bytes(600_000)))
        *wrong, right = [await client.authenticate(token) for token in arguments]
        return [each[0] for each in wrong], right, await heard(await launch(b'async def main(): return "in"'))
    """
    assert old_client(server.url, script, *bad, good) == str(
        ([False] * 6, (True, "ada"), ("Completed", "in"))
    )
    for token in bad:
        with pytest.raises(EngineError, match="The token is wrong"):
            link(server.url, token=token)
    assert link(server.url, token=good) == ("ada", False)
    assert link(server.url, token=jwt.encode(claims, secret)) == ("ada", False)  # a role grants nothing
    assert not any(each in server.log for each in (good, *bad, secret, server.secret))


async def test_the_servers_secret_makes_an_administrator(server):
    async with PieClient(server.url) as client:
        await client.internal_authenticate(server.secret)
        await client.ping()
    assert link(server.url) == ("internal", True)
    async with PieClient(server.url) as client:
        with pytest.raises(Exception, match="not this server's secret"):
            await client.internal_authenticate(server.secret[:-1])
        await client.ws.wait_closed()
    assert server.secret[:-1] not in server.log


async def test_a_removed_user_loses_open_connections_and_others_do_not(server, keys):
    assert (
        cli("users", "add", "cy", "--admin", "--key", keys / "bo.pub").stdout
        == "cy: administrator, 1 public key\n"
    )
    async with (
        connected(server.url, "cy", key(keys / "bo")) as cy,
        connected(server.url, "bo", key(keys / "bo")) as bo,
    ):
        with remote(server.url, token=users.token("cy", 1)) as window:
            assert [link[:3] for link in wait_until(lambda: window.links)] == [("cy", True, None)]
            assert cli("users", "remove", "cy").returncode == 0
            await cy.ws.wait_closed()
            assert "its user has been removed" in wait_until(lambda: window.death)
        await bo.ping()


async def test_a_user_cannot_see_or_touch_anothers_instances(server, keys, component):
    async with (
        connected(server.url, "ada", key(keys / "rsa")) as ada,
        connected(server.url, "bo", key(keys / "bo")) as bo,
    ):
        attached = await waiting(ada)
        detached = await launch(ada, "await asyncio.sleep(999)", detached=True)
        assert await statuses(bo) == {}
        for name in (attached.instance_id, detached.instance_id):
            with pytest.raises(Exception, match="no such instance"):
                await bo.attach_instance(name)
            with pytest.raises(Exception, match="not attached"):
                await bo.upload_blob(name, b"")
            await bo.signal_instance(name, "from bo")
            await bo.terminate_instance(name)
        script = "return wait(runtime.debug_query('list_running_instances')).get()"
        ((_, seen),) = await story(own := await launch(bo, component, *arguments(script)))
        assert own.instance_id in seen
        assert seen.count("Instance ID") == 1
        assert await statuses(ada) == {attached.instance_id: "Attached", detached.instance_id: "Detached"}
        await attached.send("from ada")
        assert await story(attached) == [("Completed", "from ada")]
        await detached.terminate()


def test_https_is_on_the_same_port(server, certificate):
    trust = ssl.create_default_context(cafile=certificate)
    with contextlib.closing(HTTPSConnection("127.0.0.1", server.port, context=trust)) as connection:
        for key, status in (("wrong", 401), (server.secret, 200)):
            connection.request("GET", "/v1/models", headers={"x-api-key": key})
            response = connection.getresponse()
            assert (response.status, b"tiny" in response.read()) == (status, status == 200)
    assert f"https://127.0.0.1:{server.port}/v1" in server.process.stdout.readline()


def test_a_browser_is_refused(server):
    with pytest.raises(InvalidStatus, match="403"):
        Bare(server.url, origin="http://localhost")


def test_run_connects_over_tls_only_with_a_trusted_certificate(
    server, keys, certificate, tmp_path, monkeypatch
):
    monkeypatch.delenv("SSL_CERT_FILE")
    (file := tmp_path / "a.py").write_text("async def main(): return 'in'")
    command = "run", file, "--connect", server.url, "--user", "ada", "--key", keys / "p384"
    assert cli(*command, "--ca", certificate).stdout == "in\n"
    refused = cli(*command)
    assert refused.returncode == 2
    assert "its certificate is not trusted" in refused.stderr
    with pytest.raises(EngineError, match="Cannot connect"):
        link(server.url.replace("wss", "ws"))
    with pytest.raises(EngineError, match="certificate is not trusted"):
        link(server.url.replace("127.0.0.1", "localhost"), authority=certificate)


def test_bursts_and_large_frames_cross_tls_in_both_directions_at_once(server):
    blob = bytes(range(256)) * 8192
    with remote(server.url) as client:
        for _ in range(20):
            reads = [client.client.request(commands.ReadStore("absent")) for _ in range(10)]
            assert [each.result(PATIENCE) for each in reads] == [None] * 10
            assert len(client.links) == 1
        run = client.launch(in_main("for _ in range(4): inferlet.send_blob(await inferlet.receive_blob())"))
        for _ in range(4):
            client.client.request(commands.SendBlob(run, blob))
        assert [each.data for each in client.finish(run).of(events.BlobSent)] == [blob] * 4
        assert len(client.links) == 1


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_secrets_are_for_their_owner_alone(server):
    folder = users.path().parent
    paths = [folder, users.path(), *folder.glob("*.secret")]
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o700, 0o600, 0o600]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("add internal", "A user's name has"),
        ("add ../x", "A user's name has"),
        ("add new --key absent", "Cannot read absent"),
        ("add new --key ~no-such-account/key", "Cannot read"),
        ("add new --key bo", "is a private key"),
        ("add new --key tls.pem", "is not a public key"),
        ("add new --key bo.pub --key short.pub", "at least 2,048 bits"),
        ("add new --key p521.pub", "P-256 or P-384"),
        ("remove new", "no user 'new'"),
        ("token new", "no user 'new'"),
    ],
)
def test_a_wrong_users_command_says_why_and_changes_nothing(server, keys, words, reason, monkeypatch, capsys):
    before = users.path().read_bytes()
    monkeypatch.chdir(keys)
    monkeypatch.setattr("sys.argv", ["pie-workbench", "users", *words.split()])
    assert main() == 2
    assert reason in capsys.readouterr().err
    assert users.path().read_bytes() == before


@pytest.fixture
def users_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PIE_WORKBENCH_HOME", str(tmp_path))
    users.path().parent.mkdir(parents=True)
    return users.path()


def test_users_of_format_1_still_log_in(users_file):
    shutil.copy(SAMPLES / "users-v1.json", users_file)
    assert cli("users", "list").stdout == "ada: administrator, 1 public key\nbo: user\n"
    signature = ed25519.Ed25519PrivateKey.from_private_bytes(bytes(32)).sign(b"challenge")
    assert users.by_signature("ada", signature, b"challenge")[:2] == ("ada", True)
    token = jwt.encode(
        {"sub": "bo", "role": "User", "exp": 2**32}, "made-up-secret-of-bo-for-this-sample-only"
    )
    assert users.by_token(token)[:2] == ("bo", False)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"{", "Cannot read"),
        (b'{"version": 2}', "format 2"),
        (b'{"version": 1, "users": {"\xff": 1}}', "Cannot read"),
    ],
)
def test_an_unusable_list_of_users_is_not_overwritten(users_file, content, reason):
    users_file.write_bytes(content)
    with pytest.raises(EngineError, match=reason):
        users.add("ada", [], False)
    assert users_file.read_bytes() == content
