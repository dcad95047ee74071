"""`stagepipe batch` and `generate --url`, against real servers."""

import asyncio
import collections
import csv
import json
import signal
import subprocess

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

from stagepipe.cli.api_client import ApiClient, ServerError
from stagepipe.cli.batch.manifest import BatchManifest
from tests.cli.test_cli import invoke
from tests.support import editing
from tests.support.server import STAGEPIPE, Server, free_port, run_cli, wait_for
from tests.support.steering import steered

KEY = {"STAGEPIPE_API_KEY": "a-key"}


class Folder:
    """A prompt list, and the folder that its batch goes to."""

    def __init__(self, path):
        self.path, self.out = path, path / "out"

    def run(self, server, text, *flags, name="list.csv"):
        (self.path / name).write_text(text)
        env = KEY if server.key else None
        return invoke("batch", self.path / name, "-o", self.out, "--url", server.url, *flags, env=env)

    def table(self):
        with (self.out / "manifest.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    def files(self):
        return {path.name: path.read_bytes() for path in self.out.glob("[!.]*") if path.stem != "manifest"}

    def of_rows(self):
        return [(self.out / row["files"]).read_bytes() for row in self.table()]


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def jobs_encoded(server):
    path = server.folder / "steps"
    return [line.split()[1] for line in path.read_text().splitlines() if "encoder" in line] if path.exists() else []


def test_200_rows_are_each_made_once_through_kills_of_the_client_and_the_server(folder):
    settings = [*steered("synthetic"), "limits.max_queued_jobs=12"]
    (folder.path / "list.txt").write_text("".join(f"scene {number % 150}\n" for number in range(200)))
    with Server(folder.path / "server", "synthetic", *settings, env=KEY, key="a-key") as server:
        command = [*STAGEPIPE, "batch", "list.txt", "-o", "out", "--url", server.url, "-j", "16"]

        def start():
            return subprocess.Popen(command, cwd=folder.path, env=server.env, stdout=subprocess.PIPE, text=True)

        def made():
            return len(list(folder.out.glob("*.mp4")))

        with start() as client:
            try:
                wait_for(lambda: made() >= 40)
            finally:
                client.kill()
        early = {path: path.stat().st_mtime_ns for path in folder.out.glob("*.mp4")}
        with start() as client:
            try:
                wait_for(lambda: made() >= len(early) + 40)
                server.kill_all()
                assert made() < 200
                server.start()
                assert client.wait(180) == 0
            finally:
                client.kill()
        jobs = server.get("/v1/videos?limit=100").json()["data"]
        last = server.get(f"/v1/videos?limit=100&after={jobs[-1]['id']}").json()
        jobs = {job["id"]: job for job in jobs + last["data"]}
        assert len(jobs) == 200 and not last["has_more"]
        table = folder.table()
        assert {row["job"] for row in table} == jobs.keys() and len(folder.files()) == 200
        for number, (row, data) in enumerate(zip(table, folder.of_rows(), strict=True)):
            assert (jobs[row["job"]]["prompt"], jobs[row["job"]]["seed"]) == (f"scene {number % 150}", int(row["seed"]))
            assert data == server.content(row["job"])
        assert sum(path.stat().st_mtime_ns != before for path, before in early.items()) <= 16, "those in hand"
        assert not list(folder.out.glob(".*.partial"))


def test_bad_rows_are_reported_by_line_and_a_second_run_makes_only_what_is_missing(synthetic, folder):
    text = "Prompt;Seed;Steps;Notes\na cat;1;;nice\na dog;2;none\na fox;3\n;4\nan owl;;2\n"
    synthetic.steering.plant("raise", "denoiser", seed=3)
    first = folder.run(synthetic, text)
    assert first.exit_code == 1 and "5 rows: 2 made, 3 failed" in first.output
    for part in ("list.csv:3: num_inference_steps: expected", "list.csv:5: prompt: is required", "'notes' is no field"):
        assert part in first.stderr
    cat, _, fox, _, owl = folder.table()
    assert (cat["status"], fox["status"], fox["seed"]) == ("completed", "failed", "3") and "planted" in fox["error"]
    files = folder.files()
    assert files[cat["files"]] == synthetic.generate("a cat", output_format="mp4")
    assert files[owl["files"]] == synthetic.generate("an owl", output_format="mp4", seed=owl["seed"], steps=2)

    synthetic.steering.clear()
    (folder.out / owl["files"]).unlink()
    before = len(jobs_encoded(synthetic))
    second = folder.run(synthetic, text.replace("none", "2").replace("\n;4", "").replace("nice", "very nice"))
    assert second.exit_code == 0 and "4 rows: 3 made, 1 already done" in second.output
    assert len(jobs_encoded(synthetic)) == before + 3
    assert folder.files().items() >= files.items(), "the deleted file is back, from the same seed"


def test_rows_are_known_by_what_they_ask_for_and_not_by_their_place(synthetic, folder):
    folder.run(synthetic, "prompt,steps\na cat,2\na cat,2\na dog,2\n")
    cat, twin, dog = folder.of_rows()
    assert cat != twin
    rows = [{"prompt": "a dog", "steps": 2.0}, {"prompt": "a cat", "steps": 2}, {"prompt": "a cat", "steps": 3}]
    edited = folder.run(synthetic, "\n".join(map(json.dumps, rows)), name="list.jsonl")
    assert "1 made, 2 already done" in edited.output and "1 of the folder's files" in edited.output
    assert folder.of_rows()[:2] == [dog, cat]
    assert "0 made, 2 already done" in folder.run(synthetic, "prompt,steps\na cat,2\na cat,2\n").output
    assert folder.of_rows() == [cat, twin]
    assert "1 made" in folder.run(synthetic, "prompt,steps\na cat,2\n", "--size", "8x8").output


def test_flags_are_defaults_that_a_row_beats_under_any_name(synthetic, folder):
    text = "prompt,width,steps,duration\nplain\nown,16,2,1\n"
    folder.run(synthetic, text, "--size", "8x8", "--steps", 3, "--num-frames", 2, "--set", "defaults.fps=4")
    shapes = [
        [synthetic.job(row["job"])[key] for key in ("size", "num_inference_steps", "num_frames")]
        for row in folder.table()
    ]
    assert shapes == [["8x8", 3, 2], ["16x32", 2, 4]]


def test_a_named_row_is_replaced_when_it_changes_and_no_other_file_ever_is(synthetic, folder):
    folder.out.mkdir()
    (folder.out / "mine.png").write_bytes(b"mine")
    names = ["../up", "/tmp/abs", ".hidden", "a\\b", "-rf", "x" * 300, "mine.png", "Cat", "cat.2", "a\0b"]
    rows = [
        {"prompt": "a cat", "name": "cat.jpg", "n": 2, "seed": 1},
        *({"prompt": "p", "name": name} for name in names),
    ]

    def run():
        return folder.run(synthetic, "\n".join(map(json.dumps, rows)), name="list.jsonl")

    run()
    assert folder.files().keys() == {"cat.jpeg", "cat.2.jpeg", "mine.png"} and folder.files()["mine.png"] == b"mine"
    assert all(row["error"].startswith("name: ") for row in folder.table()[1:])
    original = folder.files()
    for seed in (2, 1):
        rows[0]["seed"] = seed
        assert "1 made" in run().output
        assert folder.files()["cat.jpeg"] == original["cat.jpeg" if seed == 1 else "cat.2.jpeg"]
    (folder.out / "cat.jpeg").write_bytes(b"retouched")
    (folder.out / "cat.2.jpeg").unlink()
    run()
    assert folder.files() == original | {"cat.jpeg": b"retouched"}


def test_text_stays_text_in_file_names_and_in_a_spreadsheet(synthetic, folder):
    prompts = ["=HYPERLINK(1)", "@x", "../../etc/passwd", "猫 " * 200, "?!", 'a, "b"\nc']
    lines = [json.dumps({"prompt": prompt, "seed": 2**63}) for prompt in prompts]
    assert folder.run(synthetic, "\n".join(lines), name="list.jsonl").exit_code == 0
    table = folder.table()
    assert [row["prompt"] for row in table] == ["'=HYPERLINK(1)", "'@x", *prompts[2:]]
    assert {row["seed"] for row in table} == {f"'{2**63}"}
    assert [row["files"][:-13] for row in table] == [
        "hyperlink-1",
        "x",
        "etc-passwd",
        "-".join("猫" * 20),
        "row",
        "a-b-c",
    ]


def test_a_manifest_of_version_1_is_read_even_if_its_last_line_was_cut(synthetic, folder):
    folder.out.mkdir()
    name = "a-cat-69361047"
    entry = {"version": 1, "line": 2, "status": "completed", "prompt": "a cat", "seed": 7, "files": [f"{name}.mp4"]}
    entry |= {"id": "69361047b8937c81ff761a78", "name": name, "key": "0" * 32}
    (folder.out / f"{name}.mp4").write_bytes(b"a clip")
    (folder.out / "manifest.jsonl").write_text(json.dumps(entry) + '\n{"version": 1, "li')
    assert "0 made, 1 already done" in folder.run(synthetic, "prompt,steps\na cat,2\n").output
    assert folder.table()[0]["seed"] == "7"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("manifest.jsonl", '{"version": 2}\n', "from a later stagepipe"),
        ("manifest.jsonl", '{"prompt": "my own list"}', "manifest.jsonl:1 is no entry of a batch"),
        ("manifest.csv", "my own table", "would be overwritten"),
    ],
)
def test_a_manifest_that_is_not_ours_is_left_alone(synthetic, folder, name, content, message):
    folder.out.mkdir()
    (folder.out / name).write_text(content)
    result = folder.run(synthetic, "prompt\na cat\n")
    assert result.exit_code == 2 and message in result.output and (folder.out / name).read_text() == content


def test_two_runs_cannot_share_a_folder(synthetic, folder):
    with BatchManifest(folder.out):
        assert "another `stagepipe batch` is writing" in folder.run(synthetic, "prompt\na cat\n").output


def test_ctrl_c_keeps_a_batchs_jobs_and_cancels_that_of_generate(synthetic, folder):
    def interrupt(*arguments):
        before = len(jobs_encoded(synthetic))
        with subprocess.Popen(
            [*STAGEPIPE, *arguments, "--url", synthetic.url, "--seed", "9"], cwd=folder.path
        ) as client:
            try:
                job = wait_for(lambda: jobs_encoded(synthetic)[before:])[0]
                synthetic.steering.wait_until_at("denoiser", job)
                client.send_signal(signal.SIGINT)
                assert client.wait(60) == 1
            finally:
                client.kill()
        synthetic.steering.clear()
        return synthetic.finish(job)

    (folder.path / "list.txt").write_text("a cat")
    synthetic.steering.hold("denoiser", seed=9)
    kept = interrupt("batch", "list.txt", "-o", "out")
    assert folder.table()[0]["status"] == "pending"
    folder.run(synthetic, "a cat", "--seed", 9, name="list.txt")
    assert folder.table()[0]["job"] == kept["id"]
    synthetic.steering.hold("denoiser", seed=9)
    assert interrupt("generate", "a cat", "-o", "cat.mp4")["error"]["code"] == "cancelled"


def test_generate_writes_every_output_here_and_on_a_server(synthetic, tmp_path):
    flags = ("a cat", "--seed", 5, "--set", "defaults.n=3")
    assert (
        "out.3.mp4: 32x32, 5 frames at 16 fps, seed 7"
        in invoke("generate", "--url", synthetic.url, *flags, "-o", tmp_path / "out.mp4").output
    )
    assert invoke("generate", "synthetic", *flags, "--inline", "-o", tmp_path / "own.mp4").exit_code == 0
    for ending, seed in {"mp4": 5, "2.mp4": 6, "3.mp4": 7}.items():
        expected = synthetic.generate("a cat", seed=seed, output_format="mp4")
        assert (tmp_path / f"out.{ending}").read_bytes() == (tmp_path / f"own.{ending}").read_bytes() == expected
    assert invoke("generate", "--url", synthetic.url, "a cat", "-n", 2, "-o", tmp_path / "out.jpg").exit_code == 0
    assert Image.open(tmp_path / "out.2.jpg").format == "JPEG"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--set", "stages.denoiser.replicas=2"), "with --url, only defaults.FIELD=VALUE"),
        (("--set", "defaults.steps=2"), "did you mean 'num_inference_steps'?"),
        (("--model", "other"), "'other' is not served here"),
        (("--inline",), "give one of them"),
        (("--steps", "0"), "num_inference_steps: expected"),
    ],
)
def test_generate_on_a_server_exits_2_for_bad_input(synthetic, tmp_path, flags, message):
    result = invoke("generate", "--url", synthetic.url, "a cat", "-o", tmp_path / "out.mp4", *flags)
    assert result.exit_code == 2 and message in result.output


def write_config(path, name, denoiser, decoder="synthetic.decoder"):
    uses = ["tests.support.stages:SyntheticEncoder", denoiser, decoder]
    (path / f"{name}.yaml").write_text(json.dumps({"served_name": name, "stages": [{"name": "all", "uses": uses}]}))
    return str(path / f"{name}.yaml")


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    path, stages = tmp_path_factory.mktemp("several"), "tests.support.omni_stages:"
    sound = write_config(path, "sound", f"{stages}SoundDenoiser", f"{stages}SoundDecoder")
    editor = write_config(path, "editor", *editing.STAGES[1:])
    robot = write_config(path, "robot", f"{stages}RobotDenoiser", f"{stages}RobotDecoder")
    with Server(path, sound, flags=[editor, robot], env=KEY, key="a-key") as server:
        yield server


def test_sound_and_a_wrong_key(several, folder):
    assert folder.run(several, "prompt,duration,n,output_format,seed\nrain,1.5,2,pcm,1\n").exit_code == 0
    first, second = (folder.files()[name] for name in folder.table()[0]["files"].split("; "))
    body = {"input": "rain", "audio_length": 1.5, "seed": 2, "response_format": "pcm"}
    assert first != second == several.post("/v1/audio/generate", json=body).content
    flags = ("--url", several.url, "rain", "-o", folder.path / "rain.wav")
    assert "stereo at 24000 Hz" in invoke("generate", *flags, env=KEY).output
    refused = invoke("batch", folder.path / "list.csv", "-o", folder.out, "--url", several.url)
    assert refused.exit_code == 1 and "STAGEPIPE_API_KEY" in refused.output


def test_input_files_are_found_beside_the_list_by_a_server_and_by_pools_of_its_own(several, folder):
    (folder.path / "in").mkdir()

    def paint(name, red):
        (folder.path / "in" / name).write_bytes(editing.png((red, 0, 0)))

    def reds():
        """The model lays its input images side by side."""
        pictures = [Image.open(folder.out / row["files"]) for row in folder.table()[:2]]
        return [[picture.getpixel((x, 0))[0] for x in (0, 31)] for picture in pictures]

    paint("a.png", 10)
    paint("b.png", 20)
    (folder.path / "in/clip.mp4").write_bytes(several.generate(model="editor", output_format="mp4"))
    rows = ["one,in/a.png,png", r'two,"[""in\\a.png"", ""in/b.png""]",png', "three,in/none.png", "four,list.csv"]
    text = "\n".join(["prompt,Image,Output format,Extend", *rows, "five,,,in/clip.mp4"])
    result = folder.run(several, text, "--model", "editor", "--seed", 1)
    assert "list.csv:4: image: there is no file 'in/none.png'" in result.stderr and "list.csv:5: " in result.stderr
    assert reds() == [[10, 10], [10, 20]]
    extended = folder.table()[4]
    assert several.job(extended["job"])["num_frames"] == 17

    paint("b.png", 30)
    (folder.out / extended["files"]).unlink()
    flags = ("batch", folder.path / "list.csv", "-o", folder.out, "--config", several.folder / "editor.yaml")
    own = run_cli(*flags, "--seed", 1, env={"STAGEPIPE_TEST_FOLDER": str(folder.path)})
    assert own.returncode == 1 and "2 made, 1 already done, 2 failed" in own.stdout, own.stderr
    assert reds() == [[10, 10], [10, 30]]
    assert folder.files()[extended["files"]] == several.content(extended["job"])


def test_a_row_can_name_its_model_and_that_models_own_arguments(several, folder):
    result = folder.run(
        several, "prompt,model,Joints,sead,return_trajectory_latents\nwave,robot,3,1,no\nwave,nobody\nwave,robot,,,yes"
    )
    assert "'sead' is no field of robot, and was ignored; did you mean 'seed'?" in result.stderr
    robot, nobody, traced = folder.table()
    assert json.loads((folder.out / "manifest.jsonl").read_text().splitlines()[0])["action"]["shape"] == [3, 3]
    assert "a trajectory is fetched from a stored job" in traced["error"]
    assert several.job(robot["job"])["extra_params"] == {"joints": 3} and "is not served here" in nobody["error"]


def test_pools_are_not_started_when_nothing_is_missing(synthetic, folder):
    folder.run(synthetic, "prompt\na cat\n")
    flags = ("--config", "synthetic", "--set", "stages.denoiser.uses=no.such:Stage")
    assert "0 made, 1 already done" in invoke("batch", folder.path / "list.csv", "-o", folder.out, *flags).output


def test_nothing_is_written_if_no_server_answers(folder):
    (folder.path / "list.txt").write_text("a cat")
    flags = ("-o", folder.out, "--url", f"127.0.0.1:{free_port()}", "--wait", 0)
    result = invoke("batch", folder.path / "list.txt", *flags)
    assert result.exit_code == 1 and "no stagepipe server answers" in result.output and not folder.out.exists()


async def test_the_client_waits_as_it_is_told_and_sends_the_same_key(monkeypatch):
    def refusal(status, seconds):
        error = {"error": {"code": "busy", "message": f"busy {status}", "type": "server_error", "param": None}}
        return web.json_response(error, status=status, headers={"Retry-After": str(seconds)})

    done = {"data": [{"b64_json": "AAEC"}], "seed": 1, "output_format": "png"}
    replies = collections.deque([refusal(429, 7), refusal(503, 3), web.Response(status=502), web.json_response(done)])
    keys, pauses, notices, sleep = [], [], [], asyncio.sleep

    async def answer(request):
        if request.method == "GET":
            return web.json_response({"id": "mock", "modalities": ["image"]})
        keys.append(request.headers["Idempotency-Key"])
        return replies.popleft()

    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(pauses.append(seconds) or 0))
    (app := web.Application()).router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app) as server:
        async with ApiClient(str(server.make_url("/v1")), None, 60, notices.append) as client:
            assert (await client.make({"prompt": "a cat"}, "key")).files == [b"\0\1\2"]
        assert keys == ["key"] * 4 and [pause for pause in pauses if pause][:2] == [7, 3]
        assert notices == ["busy 503; waiting for up to 60 s"]
        replies += [refusal(429, 1), refusal(503, 1)]
        async with ApiClient(str(server.make_url("")), None, 0, notices.append) as client:
            with pytest.raises(ServerError, match="busy 503"):
                await client.make({"prompt": "a cat"}, "key")
