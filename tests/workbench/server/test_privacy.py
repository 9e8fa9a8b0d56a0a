"""What a server's users can reach of one another, with logins and without, and what a removal ends."""

import pytest

from engine.protocol import commands, events
from engine.protocol.debugging import Moment, TapedRun
from engine.protocol.errors import EngineError
from engine.protocol.examination import Recipe
from engine.protocol.home import data_dir
from engine.resources.named import Named
from tests.engine.api.pie.support import CURRENT, FORMER, Guest
from tests.support import cli, in_main, wait_until
from tests.workbench.server.pie.support import WAITS as PIE_WAITS
from tests.workbench.server.pie.support import Bare, digest
from tests.workbench.server.support import Cable, Hosted, Server, remote
from tests.workbench.server.test_remote import WAITS, folded, waiting
from workbench.remote.addresses import Address
from workbench.server import users
from workbench.server.limits import Limits

KINDS = ("pages", "embeddings", "adapters")
# It leaves one of each thing under NAME. The word and the adapter's population tell whose it is.
LEAVES = """
    name, word = NAME, WORD
    inferlet.store[name] = word
    ctx = inferlet.Context()
    ctx.fill(word)
    ctx.export(name)
    inferlet.export(name, inferlet.Embedding.allocate(1))
    inferlet.export(name, [adapter := inferlet.Adapter(rank=1, population=len(word))])
    await adapter.save(name)
"""
FINDS = """
    def attempt(read):
        try:
            return read(NAME)
        except (KeyError, ValueError):
            return None
    return [
        attempt(lambda name: inferlet.store[name]),
        attempt(lambda name: (ctx := inferlet.Context.from_export(name)).model.detokenize(ctx.tokens)),
        attempt(lambda name: inferlet.Adapter.from_export(name).population),
        attempt(lambda name: inferlet.Adapter.load(name).population),
    ]
"""
NOTHING = [None] * 4


def leave(client, name, word):
    assert client.do(LEAVES.replace("NAME", repr(name)).replace("WORD", repr(word))).failure is None


def found(client, name):
    return client.do(FINDS.replace("NAME", repr(name))).value


def of(word):
    return [word, f"<s>{word}", len(word), len(word)]


def listed(client):
    return client.do(
        f"return [sorted(inferlet.store), *(sorted(inferlet.exports(k)) for k in {KINDS})]"
    ).value


def login(host, name, **options):
    users.add(name, [], name == "root")
    return remote(host.url, token=users.token(name, 1), **options)


def space(name):
    return users.space(name, users.read()[name])


def settle(client):
    """By the second reply, the server has heard what this client has received."""
    for _ in range(2):
        client.ask(commands.ReadStore(""))


@pytest.fixture
def host(tiny):
    """Its backlog is so small that a new window gets the store and the exports from the snapshot."""
    users.add("ada", [], False)
    with Hosted(tiny, Limits(backlog=200_000), Address(port=0, auth=True), kv_tokens=1024, threads=1) as host:
        yield host


@pytest.fixture
def unlocked(tiny):
    with Hosted(tiny, kv_tokens=1024, threads=1) as host:
        yield host


def test_each_user_has_own_keys_exports_and_checkpoints_and_shares_only_by_name(host):
    with login(host, "ada") as ada, login(host, "bo") as bo, remote(host.url) as owner:
        leave(host, "notes", "the owner's")
        leave(ada, "notes", "a private prompt")
        assert (found(bo, "notes"), listed(bo)) == (NOTHING, [[]] * 4)
        for name in (
            f"{space('ada')}/notes",
            f"../{space('ada')}/notes",
            f"shared/../users/{space('ada')}/notes",
        ):
            if len(name) <= 64:
                assert found(bo, name) == NOTHING
        leave(bo, "notes", "bo's")
        leave(ada, "shared/notes", "for all")
        assert [found(each, "notes") for each in (ada, bo)] == [of("a private prompt"), of("bo's")]
        assert [found(each, "notes") for each in (host, owner)] == [of("the owner's")] * 2
        assert [found(each, "shared/notes") for each in (bo, host)] == [of("for all")] * 2
        assert listed(bo) == [["notes", "shared/notes"]] * 4

        bo.do(f"del inferlet.store['notes']\nfor kind in {KINDS}: inferlet.release('notes', kind)")
        assert (listed(bo), found(ada, "notes")) == ([["shared/notes"]] * 4, of("a private prompt"))
        assert "private prompt" not in repr(bo.events)


def test_checkpoints_of_the_last_release_stay_with_the_owner(host):
    (folder := data_dir() / "adapters").mkdir(parents=True)
    saved = host.do("inferlet.send_blob(await inferlet.Adapter(rank=1, population=5).save())")
    for file in ("adapter_old.safetensors", "adapter_shared%2Fold.safetensors"):
        (folder / file).write_bytes(saved.of(events.BlobSent)[0].data)
    with login(host, "ada") as ada:
        for name in ("old", "shared/old"):
            assert found(ada, name) == NOTHING
            assert ada.do(f"await inferlet.Adapter(rank=1).save({name!r})").failure is None
            assert found(host, name)[3] == 5


def test_both_worlds_of_pie_have_their_users_space(host):
    with login(host, "ada") as ada, login(host, "bo") as bo:
        Guest(ada, CURRENT)("""
            for name in ('mine', 'shared/ours'):
                kvs.store_set(name, 'x')
                for kind in range(3):
                    common.export_resources(q, kind, allocate(kind, 1), name)
        """)
        current = """
            exports = [[name for name, _ in common.get_all_exported_resources(q, kind)] for kind in range(3)]
            return kvs.store_exists('mine'), kvs.store_get('mine'), kvs.store_list_keys(), *exports
        """
        former = "return core.store_list_keys(), [name for name, _ in allocate.get_all_exported_kv_pages(q)]"
        assert Guest(ada, CURRENT)(current) == [True, "x", *[["mine", "shared/ours"]] * 4]
        assert Guest(ada, FORMER)(former) == [["mine", "shared/ours"]] * 2
        new, old = Guest(bo, CURRENT), Guest(bo, FORMER)
        assert new(current) == [False, None, *[["shared/ours"]] * 4]
        assert old(former) == [["shared/ours"]] * 2
        for guest, script in (
            (new, "common.import_resources(q, PAGE, 'mine')"),
            (new, "common.release_exported_resources(q, PAGE, 'mine')"),
            (old, "allocate.import_kv_pages(q, [1], 'mine')"),
            (old, "allocate.unexport_kv_pages(q, 'mine')"),
        ):
            assert "no export of pages is called 'mine'" in guest.failure(script)


def test_a_topic_reaches_another_user_only_if_it_is_shared(host):
    hears = in_main("""
        own, common = inferlet.subscribe('news'), inferlet.subscribe('shared/news')
        await inferlet.receive()
        return await anext(own), await anext(common)
    """)
    with login(host, "ada") as ada, login(host, "bo") as bo:
        runs = waiting(ada, hears), waiting(bo, hears)
        ada.do("inferlet.broadcast('news', 'confidential'); inferlet.broadcast('shared/news', 'for all')")
        ada.ask(commands.Publish("news", "confidential"))
        host.ask(commands.Publish("news", "confidential"))
        bo.ask(commands.Publish("news", "bo's"))
        for client, run, word in zip((ada, bo), runs, ("confidential", "bo's"), strict=True):
            client.ask(commands.SendMessage(run, ""))
            assert client.finish(run).value == [word, "for all"]
        assert [each.text for each in bo.events if isinstance(each, events.Broadcast)] == ["for all", "bo's"]


def test_launched_runs_and_what_ifs_have_their_users_space(host):
    source = """
        import inferlet
        async def child():
            inferlet.store["by child"] = inferlet.store["word"]
        async def main():
            await inferlet.launch(child)
    """
    forks = in_main("""
        ctx = inferlet.Context.from_export('word')
        ctx.export('copy')
        await ctx.generate(1, 0)
        return inferlet.store['word'], sorted(inferlet.exports())
    """)
    with login(host, "ada") as ada, login(host, "bo") as bo:
        leave(ada, "word", "ada's")
        assert ada.run(source).failure is None
        first = ada.run(forks)
        tape, (token,) = [each.data for each in first.of(events.Taped)], first.of(events.TokenChosen)
        what_if = commands.StartWhatIf(
            TapedRun(1, 0, "test.py", forks, [], 0, None, tape), Moment(token.moment)
        )
        run = ada.ask(what_if)
        assert listed(bo) == listed(host) == [[]] * 4
        ada.ask(commands.Resume(run))
        assert ada.finish(run).value == ["ada's", ["copy", "word"]]
        assert listed(ada)[:2] == [["by child", "word"], ["copy", "word"]]


def test_a_window_sees_and_changes_only_its_users_space_but_an_administrators_reaches_all(host):
    with login(host, "ada") as ada, login(host, "bo") as early:
        leave(ada, "diary", "confidential")
        leave(ada, "shared/list", "for all")
        ada.ask(commands.WriteStore("typed", "confidential"))
        ada.do("print('x' * 300_000)")
        with login(host, "bo") as late, login(host, "ada") as again, login(host, "root") as root:
            for bo in (early, late):
                assert bo.ask(commands.ReadStore("diary")) is None
                bo.ask(commands.WriteStore("diary", None))
                with pytest.raises(EngineError, match="no export"):
                    bo.ask(commands.ReleaseExport("tiny", "pages", "diary"))
                traffic = folded(bo).traffic
                assert [name.text for name in traffic.messages.store] == ["shared/list"]
                assert [name.text for _, name in traffic.pools["tiny"].exports] == ["shared/list"] * 3
                assert "confidential" not in repr(bo.events)
                assert space("ada") not in repr(bo.events)
            for other in (space("ada"), ""):
                for command in (
                    commands.ReadStore("diary", other),
                    commands.WriteStore("diary", "", other),
                    commands.Publish("diary", "", other),
                    commands.ReleaseExport("tiny", "pages", "diary", other),
                ):
                    with pytest.raises(EngineError, match="another user's space"):
                        late.ask(command)
            for client in (late, root):
                with pytest.raises(EngineError, match="the server's own"):
                    client.ask(commands.ClearSpace(space("ada")))

            assert again.ask(commands.ReadStore("diary")) == "confidential"
            assert [name.text for name in folded(again).traffic.messages.store] == [
                "diary",
                "shared/list",
                "typed",
            ]
            root.ask(commands.WriteStore("diary", "root's"))
            store = folded(root).traffic.messages.store
            diaries = {name.user: text for name, (text, _) in store.items() if name.text == "diary"}
            assert diaries == {"ada": "confidential", "root": "root's"}
            root.ask(commands.ReleaseExport("tiny", "pages", "diary", space("ada")))
            assert listed(ada)[1] == ["shared/list"]


def test_an_adapter_can_be_read_only_by_users_whose_runs_have_held_it(host):
    trains = """
        ctx = inferlet.Context()
        ctx.use_adapter(adapter := inferlet.Adapter(rank=1))
        ctx.fill('a')
        await ctx.distribution()
        inferlet.export('shared/lora', [adapter])
    """
    with login(host, "ada") as ada, login(host, "bo") as bo:
        adapter = ada.do(trains).of(events.PassSubmitted)[-1].adapter
        recipe = Recipe("tiny", [1], [0], adapters=[(0, adapter)])
        for command in (commands.ReadAdapter("tiny", adapter[0]), commands.ReadLogits(recipe, 0)):
            assert len(ada.ask(command)) == len(host.ask(command)) > 0
            with pytest.raises(EngineError, match="belongs to another user"):
                bo.ask(command)
        bo.do("inferlet.Adapter.from_export('shared/lora')")
        assert bo.ask(command) == ada.ask(command)


def test_a_user_who_fills_the_store_leaves_room_for_the_others(host):
    fills = """
        for size in (2**22, 2**16, 2**10, 1):
            try:
                while True:
                    inferlet.store[f'shared/{len(inferlet.store)}'] = 'x' * size
            except inferlet.OutOfResources:
                pass
    """
    with login(host, "ada") as ada, login(host, "bo") as bo:
        assert ada.do(fills).failure is None
        with pytest.raises(EngineError, match="the store is full"):
            ada.ask(commands.WriteStore("one more", "x" * 100))
        for key in ("own", "shared/new"):
            bo.ask(commands.WriteStore(key, "x" * 100))
            assert bo.ask(commands.ReadStore(key)) == "x" * 100


def test_an_entry_counts_against_its_last_writer():
    table = Named(2, 10)
    assert [table.put("ada", name, "", 5) for name in ("a", "shared/b", "c", "a")] == [
        True,
        True,
        False,
        True,
    ]
    assert (table.put("bo", "shared/b", "", 11), table.put("ada", "c", "", 1)) == (False, False)
    assert (table.put("bo", "shared/b", "", 10), table.put("ada", "c", "", 5)) == (True, True)
    assert not table.put("bo", "d", "", 1)


def test_without_logins_all_runs_share_one_space(unlocked):
    with remote(unlocked.url, user="ada") as ada, remote(unlocked.url, user="bo") as bo:
        leave(ada, "notes", "as in Pie")
        assert found(bo, "notes") == found(unlocked, "notes") == of("as in Pie")


@pytest.mark.parametrize("window", [False, True])
def test_without_logins_a_name_reaches_no_run_of_another_client(unlocked, window, monkeypatch, tmp_path):
    with Cable(unlocked.port) as cable:
        with remote(cable.url, user="ada", window=window) as left:
            unread = waiting(left)
        unlocked.ask(commands.SendMessage(unread, "secret"))
        with remote(cable.url, user="ada", window=window) as ada:
            run = waiting(ada)
            with monkeypatch.context() as patch:
                patch.setenv("PIE_WORKBENCH_HOME", str(tmp_path / "another account"))
                with remote(cable.url, user="ada", window=window) as stranger:
                    stranger.ask(commands.Stop(run))
                    for command in (commands.SendMessage(run, "x"), commands.Pause(run)):
                        with pytest.raises(EngineError, match="is not running"):
                            stranger.ask(command)
                    assert [event for event in stranger.events if event.run] == []
            cable.pull()
            wait_until(lambda: ada.links[-1].trouble)
            cable.plug()
            ada.ask(commands.SendMessage(run, "still mine"))
            assert ada.finish(run).text == "still mine"
            assert [each.value for each in ada.of_run(unread).of(events.RunEnded)] == ["secret"] * window


def test_the_owners_next_window_gets_the_unread_results(unlocked):
    with remote(unlocked.url) as first:
        run = waiting(first)
    unlocked.ask(commands.SendMessage(run, "unread"))
    unlocked.finish(run)
    with remote(unlocked.url, user="internal") as stranger:
        settle(stranger)
        assert stranger.of_run(run).events == []
    with remote(unlocked.url) as second:
        assert second.finish(run).text == "unread"


def test_a_removal_ends_the_users_runs_and_exports_and_the_next_of_that_name_inherits_nothing(tiny):
    users.add("ada", [], False)
    with (
        Server("--model", tiny, "--auth", "--kv-tokens", 1024, "--threads", 1) as server,
        remote(server.url) as owner,
        login(server, "bo") as bo,
    ):
        leave(bo, "notes", "bo's")
        lasting, before = waiting(bo), owner.ask(commands.ReadStatus())
        with login(server, "ada") as ada:
            leave(ada, "notes", "confidential")
            leave(ada, "shared/notes", "for all")
            waiting(ada, in_main("pages = inferlet.Page.allocate(40); await inferlet.receive()"))
            unread = waiting(ada)
        owner.ask(commands.SendMessage(unread, "confidential"))
        owner.finish(unread)
        with Bare(server.url) as pie:
            pie.ask("authenticate", token=users.token("ada", 1))
            pie.chunk(PIE_WAITS)
            pie.receive()
            instance = pie.ask("launch_instance", program_hash=digest(PIE_WAITS), detached=True)["message"]
        assert len(owner.ask(commands.ReadStatus()).runs) == 3

        assert cli("users", "remove", "ada").returncode == 0
        with login(server, "ada") as heir, Bare(server.url) as pie:
            wait_until(lambda: owner.ask(commands.ReadStatus()).runs == [lasting])
            assert owner.ask(commands.ReadStatus()).pools == before.pools
            assert [name.user for name in folded(owner).traffic.messages.store] == ["bo", ""]
            assert found(heir, "notes") == NOTHING
            assert "confidential" not in repr(heir.events)
            assert len(folded(heir).runs) == 1
            pie.ask("authenticate", token=users.token("ada", 1))
            assert pie.ask("list_instances")["instances"] == []
            assert not pie.ask("attach_instance", instance_id=instance)["successful"]
        assert found(bo, "notes") == of("bo's")


def test_a_removal_reaches_the_runs_from_a_windows_earlier_server(host):
    with login(host, "ada") as ada:
        run = waiting(ada, WAITS)
    host.serve_again(Address(port=0, auth=True))
    users.remove("ada")
    assert host.finish(run).events[-1].status == "stopped"
