"""Who and what gets past the port: keys, web pages, bodies, and connections that only take up room."""

import contextlib
import gzip
import http.client
import json
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import anthropic
import jwt
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus

from engine.protocol import commands, events
from engine.protocol.errors import EngineError
from tests.support import PATIENCE, in_main, wait_until
from tests.workbench.server.pie.support import Bare, fresh_home
from tests.workbench.server.support import Hosted
from workbench.remote.addresses import Address
from workbench.server import users
from workbench.server.embedded import Embedded
from workbench.server.limits import MAX_FRAME, Limits
from workbench.server.request_body import Nesting

PAGE, MIB = "http://localhost:3000", 1 << 20
CHAT, TOKENIZE = "/v1/chat/completions", "/tokenize"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
ENDLESS = "request = await inferlet.chat_request(); request.send('content', 'So'); await asyncio.sleep(999)"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield fresh_home(tmp_path_factory.mktemp("home"), patch)


@pytest.fixture(scope="module")
def hosted(home, tiny):
    users.add("ada", [], False)
    with Hosted(tiny, kv_tokens=512, threads=1) as host:
        yield host


@pytest.fixture
def serve(hosted, home, caplog):
    """Puts a new port before the one engine. Afterwards all has been given back, and no error logged."""
    (program := home / "endless.py").write_text(in_main(ENDLESS))

    def start(auth=False, origins=(), **limits):
        address = Address(port=0, auth=auth, origins=origins)
        hosted.serve_again(address, replace(Limits(), **limits), {"endless": program})
        return hosted

    yield start
    front, gateway = hosted.embedded.front, hosted.embedded._gateway
    wait_until(lambda: not (front.connections or gateway.incoming._taken))
    assert [each.getMessage() for each in caplog.get_records("call") if each.levelname == "ERROR"] == []


def connect(host):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", host.port, timeout=PATIENCE))


def send(connection, path="/v1/models", body=None, method=None, **headers):
    body = json.dumps(body) if isinstance(body, dict) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
    return connection.getresponse()


def ask(host, *request, **headers):
    with connect(host) as connection:
        response = send(connection, *request, **headers)
        response.text = response.read().decode()
        return response


def complaint(response):
    return response.status, json.loads(response.text)["error"]["message"]


@contextlib.contextmanager
def begun(host, data=b""):
    with socket.create_connection(("127.0.0.1", host.port), PATIENCE) as bare:
        bare.sendall(data)
        yield bare


def head(*lines, path=TOKENIZE):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: localhost", *lines, "", ""]).encode()


def answer(bare):
    (response := http.client.HTTPResponse(bare)).begin()
    response.text = response.read().decode()
    return response


def is_closed(bare):
    with contextlib.suppress(ConnectionError):
        return bare.recv(1) == b""
    return True


def launcher(host, **headers):
    """The user of the run that a request starts."""
    response = ask(host, CHAT, HELLO, User_Agent=(mark := f"test {time.time_ns()}"), **headers)
    assert response.status == 200, response.text
    return host.wait_until_event(
        lambda event: isinstance(event, events.RunStarted) and event.request and event.request.client == mark
    ).user


def test_with_logins_a_token_or_the_secret_is_the_key_in_either_header(serve):
    host, token = serve(auth=True), users.token("ada", 1)
    assert launcher(host, Authorization=f"Bearer {token}") == launcher(host, Authorization=token) == "ada"
    assert launcher(host, Authorization="Bearer placeholder", x_api_key=token) == "ada"
    assert launcher(host, Authorization=f"bearer {host.embedded.front.auth.secret}") == "internal"


def test_with_logins_any_other_key_gets_a_401_that_each_client_understands(serve, caplog):
    host = serve(auth=True)
    claims = {"sub": "ada", "role": "User", "exp": int(time.time()) + 3600}
    for key in ("sk-made-up", "\xff\xfe", jwt.encode(claims, "x" * 64), users.token("ada", -1)):
        assert complaint(ask(host, x_api_key=key))[0] == 401
        assert key not in caplog.text
    for path, body in (("/v1/models", None), ("/tokenizer_info", None), (CHAT, HELLO), ("/absent", None)):
        response = ask(host, path, body)
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert "users token NAME" in response.text
    base = host.embedded.front.base_url
    with openai.OpenAI(base_url=base, api_key="wrong") as client:
        with pytest.raises(openai.AuthenticationError) as refused:
            client.models.list()
        assert refused.value.code == "invalid_api_key"
    with anthropic.Anthropic(base_url=base.removesuffix("/v1"), api_key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError) as refused:
            client.messages.create(model="any", **HELLO)
        assert (refused.value.body["type"], refused.value.body["error"]["type"]) == (
            "error",
            "authentication_error",
        )


def test_without_logins_any_key_is_a_guest_and_a_token_still_names_its_user(serve):
    host = serve()
    assert launcher(host) == launcher(host, Authorization="Bearer sk-made-up") == "anonymous"
    assert launcher(host, x_api_key=users.token("ada", 1)) == "ada"


def test_a_token_is_checked_once_but_is_refused_as_soon_as_it_expires_or_its_user_goes(serve, monkeypatch):
    users.add("brief", [], False)
    host, token, checks, check = serve(auth=True), users.token("brief", 1), [], users.by_token
    monkeypatch.setattr(users, "by_token", lambda text: checks.append(text) or check(text))
    assert ([ask(host, x_api_key=token).status for _ in range(5)], len(checks)) == ([200] * 5, 1)
    short = users.token("brief", 2 / 86400)
    wait_until(lambda: ask(host, x_api_key=short).status == 401)
    users.remove("brief")
    assert ask(host, x_api_key=token).status == 401


def test_a_removed_users_open_requests_end_and_those_of_others_go_on(serve):
    users.add("leaver", [], False)
    host, token = serve(auth=True), users.token("leaver", 1)
    body = b'{"prompt": "Hello"}'
    halves = [
        head(f"x-api-key: {key}", f"Content-Length: {len(body)}") + body[:5]
        for key in (token, users.token("ada", 1))
    ]
    with begun(host, halves[0]) as sending, begun(host, halves[1]) as other, connect(host) as streaming:
        stream = send(streaming, CHAT, {**HELLO, "model": "endless", "stream": True}, x_api_key=token)
        assert stream.status == 200
        users.remove("leaver")
        assert complaint(answer(sending)) == (401, "The key's user has been removed.")
        assert b'"error"' in stream.read()
        other.sendall(body[5:])
        assert answer(other).status == 200
    wait_until(lambda: not host.embedded._gateway.backlog.live)


def test_health_needs_no_key_and_tells_nothing_else(serve):
    host = serve(auth=True)
    response = ask(host, "/health")
    assert (response.status, json.loads(response.text), response.headers["Server"]) == (
        200,
        {"status": "ok"},
        None,
    )
    host.embedded._gateway.trouble = "The worker at private.example has been lost."
    assert complaint(ask(host, "/health")) == (503, "The server cannot answer requests now.")


@pytest.mark.parametrize("auth", [False, True])
def test_no_web_page_gets_in_unlisted_even_with_a_key(serve, auth):
    host, key = serve(auth, (PAGE,)), users.token("ada", 1)
    for origin in ("https://evil.example", "null", "", "http://localhost:3001", f"{PAGE}.evil.example"):
        for request in (("/v1/models",), ("/health",), (CHAT, HELLO), (CHAT, None, "OPTIONS")):
            response = ask(host, *request, Origin=origin, x_api_key=key)
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (403, None)
            assert "--allow-origin" in response.text
    with pytest.raises(InvalidStatus, match="403"):
        Bare(host.url, origin="https://evil.example")
    for site in ("cross-site", "same-site"):  # An image or a script tag sends no origin.
        assert ask(host, Sec_Fetch_Site=site, Sec_Fetch_Mode="no-cors", x_api_key=key).status == 403
    # These are the browser's address bar, and Node's fetch.
    assert ask(host, Sec_Fetch_Site="none", Sec_Fetch_Mode="navigate", x_api_key=key).status == 200
    assert ask(host, Sec_Fetch_Mode="cors", x_api_key=key).status == 200


def test_without_logins_only_local_host_names_are_answered(serve):
    host = serve(origins=("https://chat.example",))
    local = "localhost", "LocalHost.:9000", "127.0.0.1:1", "127.8.8.8", "[::1]:8080", "app.localhost"
    for name in (*local, "host.docker.internal:8080", "chat.example"):
        assert ask(host, Host=name).status == 200, name
    foreign = "evil.example:8080", "localhost.evil.example", "127.0.0.1.evil.example", "evillocalhost"
    for name in (*foreign, "localhost@evil.example", "0.0.0.0:8080", "192.168.1.2", "[::1", "\xff"):
        status, text = complaint(ask(host, Host=name, Sec_Fetch_Site="same-origin"))
        assert (status, "--auth" in text) == (403, True), name


def test_with_logins_a_proxy_may_pass_any_host_name_on(serve):
    host = serve(auth=True)
    assert ask(host, Host="llm.example", x_api_key=users.token("ada", 1)).status == 200
    assert ask(host, Host="llm.example").status == 401


def test_a_listed_page_can_ask_first_and_then_read_streams_and_errors(serve):
    host, key = serve(True, (PAGE,)), users.token("ada", 1)
    wanted = "authorization, content-type, x-stainless-os"
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": wanted}
    page = {"Origin": PAGE, "Sec-Fetch-Site": "same-site"}
    responses = [
        preflight := ask(host, CHAT, None, "OPTIONS", **asked, **page),
        stream := ask(host, CHAT, {**HELLO, "stream": True}, x_api_key=key, **page),
        ask(host, CHAT, HELLO, **page),
        ask(host, CHAT, {}, x_api_key=key, **page),
        ask(host, "/absent", x_api_key=key, **page),
    ]
    assert [each.status for each in responses] == [204, 200, 401, 400, 404]
    assert {(each.headers["Access-Control-Allow-Origin"], each.headers["Vary"]) for each in responses} == {
        (PAGE, "Origin")
    }
    assert preflight.headers["Access-Control-Allow-Headers"] == wanted
    assert "POST" in preflight.headers["Access-Control-Allow-Methods"]
    assert stream.text.endswith("data: [DONE]\n\n")
    with Bare(host.url, origin=PAGE) as bare:
        assert bare.ask("authenticate", token=key)["successful"]


def test_pages_from_files_can_be_listed_only_with_logins(serve):
    assert ask(serve(True, ("null",)), Origin="null", x_api_key=users.token("ada", 1)).status == 200
    embedded = Embedded(Address(port=0, origins=("null",)))
    with pytest.raises(EngineError, match="needs --auth"):
        embedded.open().result(PATIENCE)
    embedded.close("The test is over.")


def test_a_body_may_have_16_mib_and_one_more_byte_is_refused_before_it_is_sent(serve):
    host = serve()
    assert ask(host, TOKENIZE, b'{"prompt": "Hello"}'.ljust(16 * MIB)).status == 200
    with begun(host, head(f"Content-Length: {16 * MIB + 1}")) as bare:
        assert complaint(answer(bare)) == (413, "The request's body is too large: this server takes 16 MiB.")
    assert ask(host, TOKENIZE, bytes(20 * MIB)).status == 413  # This client reads only once it has sent all.


def test_a_chunked_or_compressed_body_is_read_and_is_refused_before_its_end_if_too_large(serve):
    host, body = serve(body=MIB), b'{"prompt": "Hello"}'.rjust(MIB)
    expected = ask(host, TOKENIZE, body).text
    assert json.loads(expected)["tokens"]
    assert ask(host, TOKENIZE, iter([body[:-5], body[-5:]])).text == expected
    assert ask(host, TOKENIZE, gzip.compress(body), Content_Encoding="gzip").text == expected
    assert ask(host, TOKENIZE, zlib.compress(body), Content_Encoding="deflate").text == expected
    with begun(host, head("Transfer-Encoding: chunked") + b"%x\r\n %s\r\n" % (MIB + 1, body)) as bare:
        assert answer(bare).status == 413
    with begun(
        host, head("Content-Encoding: gzip", "Content-Length: 999999") + gzip.compress(body * 9)
    ) as bare:
        assert answer(bare).status == 413
    assert ask(host, TOKENIZE, body, Content_Encoding="gzip").status == 400
    assert ask(host, TOKENIZE, body, Content_Encoding="br").status == 415


def test_a_body_may_nest_64_levels_and_a_deeper_one_is_refused_before_its_end(serve):
    host = serve()
    assert (
        ask(host, TOKENIZE, b'{"prompt": "%s", "x": %s%s}' % (b"[" * 99, b"[" * 63, b"]" * 63)).status == 200
    )
    with begun(host, head("Content-Length: 999999") + b'{"x": ' + b"[" * 64) as bare:
        assert complaint(answer(bare)) == (400, "The request's body is nested more than 64 levels deep.")


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, list | dict) else 0


TRICKY = st.text('"\\[]{}é\n', max_size=6)


@given(
    st.recursive(
        TRICKY, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3)
    ),
    st.integers(1, 9),
)
def test_the_depth_is_that_of_the_parsed_value_however_the_text_is_cut(value, size):
    text, nesting = json.dumps(value).encode(), Nesting()
    assert max(nesting.deepest(text[at : at + size]) for at in range(0, len(text), size)) == depth(value)


def test_bodies_count_against_their_users_share_of_the_memory(serve):
    host, body = serve(incoming=2 * MIB), b'{"prompt": "Hello"}'.ljust(MIB // 2)
    with begun(host, head(f"Content-Length: {MIB}") + body + b" "):
        wait_until(lambda: host.embedded._gateway.incoming._taken.get("anonymous", 0) > len(body))
        status, text = complaint(ask(host, TOKENIZE, body))
        assert (status, "no room" in text) == (503, True)
        assert ask(host, TOKENIZE, body, x_api_key=users.token("ada", 1)).status == 200
    wait_until(lambda: ask(host, TOKENIZE, body).status == 200)


def test_silent_and_slow_connections_time_out_but_a_waiting_request_or_websocket_does_not(serve):
    host = serve(idle=1)
    with (
        Bare(host.url) as websocket,
        connect(host) as streaming,
        begun(host) as silent,
        begun(host, b"GET /health HTTP/1.1\r\nX-Slow: ") as dripping,
        begun(host, head("Content-Length: 99") + b"{") as unfinished,
        begun(host, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n") as kept,
    ):
        stream = send(streaming, CHAT, {**HELLO, "model": "endless", "stream": True})
        with pytest.raises(ConnectionError):
            wait_until(lambda: dripping.sendall(b"a") or time.sleep(0.1))
        assert (answer(unfinished).status, answer(kept).status) == (408, 200)
        assert (is_closed(silent), is_closed(kept)) == (True, True)
        assert websocket.answers() == []
        serve()
        assert b"The window listens elsewhere." in stream.read()


def test_at_the_limit_idle_connections_make_room_and_busy_ones_do_not(serve):
    host = serve(connections=6)
    with Bare(host.url) as busy, begun(host) as oldest, begun(host, b"GET /hea"):
        wait_until(lambda: len(host.embedded.front.connections) == 3)
        time.sleep(1.1)  # A connection counts as idle after a second.
        with Bare(host.url), Bare(host.url):
            assert is_closed(oldest)
            status, text = complaint(response := ask(host))
            assert (status, "Too many connections" in text) == (503, True)
            assert response.headers["Retry-After"]
            assert busy.answers() == []


def test_200_clients_on_loopback_are_served_at_once(serve):
    host, body = serve(auth=True), b'{"prompt": "Hello"}'
    start = head(f"x-api-key: {users.token('ada', 1)}", f"Content-Length: {len(body)}")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(begun(host, start)) for _ in range(200)]
        for client in clients:
            client.sendall(body)
        assert [answer(client).status for client in clients] == [200] * 200


def test_a_wrong_path_or_method_is_told_the_right_ones(serve):
    host = serve()
    status, text = complaint(ask(host, "/v1/v1/chat/completions", HELLO))
    assert (status, "no route POST /v1/v1/chat/completions" in text, f" {CHAT}," in text) == (404, True, True)
    response = ask(host, CHAT)
    assert complaint(response) == (405, f"There is no route GET {CHAT}. Use POST.")
    assert response.headers["Allow"] == "POST"
    assert complaint(ask(host, "/%ff%00"))[0] == 404


def test_the_habits_of_curl_and_java_do_no_harm(serve):
    host, body = serve(), b'{"prompt": "a=1&b+c %41"}'
    expected = ask(host, TOKENIZE, body, Content_Type="application/json").text
    assert json.loads(expected)["tokens"]
    assert ask(host, TOKENIZE, body, Content_Type="application/x-www-form-urlencoded").text == expected
    assert ask(host, TOKENIZE, body, Expect="100-continue").text == expected
    assert ask(host, TOKENIZE, body, Connection="Upgrade, HTTP2-Settings", Upgrade="h2c").text == expected


def test_junk_and_lost_connections_leave_no_error_or_key_in_the_log(serve, caplog):
    host = serve()
    upgrade = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    long = b"GET / HTTP/1.1\r\nAuthorization: Bearer sk-private" + b"x" * 9000 + b"\r\n\r\n"
    for junk in (b"\x16\x03\x01\x02\x00" + bytes(99), long, upgrade, head("Content-Length: -1")):
        with begun(host, junk) as bare:
            response = answer(bare)
            assert (response.status, "sk-private" in response.text) == (400, False)
    for start in (
        b"POST /tok",
        head("Content-Length: 9") + b"{",
        head("Transfer-Encoding: chunked") + b"zz\r\n",
    ):
        with begun(host, start):
            assert ask(host, "/health").status == 200
    with Bare(host.url, subprotocols=["key.sk-private"]) as bare:
        assert bare.answers() == []
    assert "sk-private" not in caplog.text


def test_a_websocket_takes_a_message_of_the_limit_and_names_the_reason_for_its_end(serve):
    host = serve()
    with Bare(host.url) as bare, Bare(host.url) as staying:
        bare.socket.send(bytes(MAX_FRAME))
        assert [each["type"] for each in bare.answers()] == ["server_event"]
        assert bare.socket.ping().wait(PATIENCE)
        with contextlib.suppress(ConnectionClosed):
            bare.socket.send(bytes(MAX_FRAME + 1))
        with pytest.raises(ConnectionClosed, match="received 1009"):
            bare.receive()
        serve()
        with pytest.raises(
            ConnectionClosed, match=r"received 1001 \(going away\) The window listens elsewhere"
        ):
            staying.receive()


def test_a_server_that_closes_gives_each_open_request_an_error(serve):
    host, endless = serve(), {**HELLO, "model": "endless"}
    gateway = host.embedded._gateway
    with (
        begun(host, head("Content-Length: 9") + b"{") as sending,
        connect(host) as streaming,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(ask, host, CHAT, endless)
        stream = send(streaming, CHAT, {**endless, "stream": True})
        wait_until(lambda: len(gateway.backlog.live) == 2)
        serve()
        assert complaint(answer(sending)) == (503, "The window listens elsewhere.")
        status, text = complaint(waiting.result())
        assert (status, "The window listens elsewhere." in text) == (503, True)
        assert b"The window listens elsewhere." in stream.read()
    wait_until(lambda: not host.ask(commands.ReadStatus()).runs)
