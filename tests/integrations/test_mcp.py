"""`truetune mcp`, through the SDK's own client."""

import subprocess
import sys

import pytest
from candidates import START, candidate, cases_made, environment, old
from jobs import command, written
from processes import is_running
from stores import run

mcp, anyio = pytest.importorskip("mcp"), pytest.importorskip("anyio")


def talk(folder, conversation):
    async def main():
        program, *words = command("mcp")
        server = mcp.StdioServerParameters(command=program, args=words, cwd=folder, env=environment())
        with anyio.fail_after(120):
            async with mcp.Client(mcp.stdio_client(server, errlog=sys.__stderr__)) as client:
                await conversation(client)

    anyio.run(main)


def test_an_agent_compares_one_version_after_another(tmp_path):
    noise = "print('{'); os.write(1, b'}'); os.system('echo [')"
    old(tmp_path).write_text((tmp_path / "old.py").read_text() + noise)
    new, progress = tmp_path / "new.py", []

    async def conversation(client):
        def compare(name="new.py:f", **options):
            return client.call_tool("compare", {"old": "old.py:f", "new": name}, **options)

        assert [tool.name for tool in (await client.list_tools()).tools] == ["compare", "tune"]
        candidate(new, 100, top=noise)
        answer = (await compare()).structured_content
        assert (answer["verdict"], round(answer["speedup"], 1), answer["time"]) == ("faster", 4, "100 µs")
        assert answer["explanation"]

        candidate(new, 100, "np.cos(x)")
        answer = (await compare()).structured_content
        assert (answer.keys(), answer["verdict"]) == ({"verdict", "why"}, "wrong")
        assert "64 of 64 elements of output differ" in answer["why"]

        refused = await compare("nem.py:f")
        assert refused.is_error and "nem.py is not a file" in refused.content[0].text
        assert cases_made(tmp_path) == 3

        candidate(new, first="open('hung', 'w').write(str(os.getpid())); time.sleep(99)")
        with anyio.CancelScope() as scope:

            async def cancel_once_it_hangs(seconds, total, message):
                progress.append(seconds)
                if (tmp_path / "hung").exists() and (tmp_path / "hung").read_text():
                    scope.cancel()

            await compare(progress_callback=cancel_once_it_hangs)
        assert scope.cancelled_caught and progress == sorted(set(progress))

        candidate(new, 800)
        assert (await compare()).structured_content["verdict"] == "slower"
        assert not is_running((tmp_path / "hung").read_text())

    talk(tmp_path, conversation)


def test_an_agent_tunes_a_job_and_hears_of_one_that_crashes(tmp_path):
    job = """
import truetune as tt
def f(x, STEP):
    spend(400 // STEP)
    return x * (2 if STEP < 4 else 3)
job = tt.Job(tt.Function(f), tt.Space({"STEP": [1, 2, 4]}, default={"STEP": 1}), arguments={"x": np.arange(9.0)})
print("{")
"""
    written(tmp_path / "job.py", START + job)
    written(tmp_path / "crashes.py", "import os; os.abort()")

    async def conversation(client):
        refused = await client.call_tool("tune", {"job": "crashes.py"})
        assert refused.is_error and "SIGABRT" in refused.content[0].text

        (answer,) = (await client.call_tool("tune", {"job": "job.py"})).structured_content["results"]
        assert (answer["verdict"], answer["best"], answer["trials"]) == ("faster", {"STEP": 2}, 3)
        assert answer["failures"][0].startswith("1 wrong, such as STEP=4")

    talk(tmp_path, conversation)
    assert (tmp_path / "truetune.db").exists()


def test_without_the_extra_the_command_says_what_to_install(monkeypatch):
    monkeypatch.setattr("truetune.cli.mcp.find_spec", lambda name: None)

    done = run("mcp")

    assert done.exit_code == 2 and "pip install 'truetune[mcp]'" in done.stderr


def test_a_client_that_goes_away_leaves_no_traceback(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command("mcp"), cwd=tmp_path, env=environment(), **pipes) as server:
        server.stdout.close()
        errors = server.communicate(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n' * 50, timeout=120)[1]

    assert (server.returncode, errors) == (0, b"")
