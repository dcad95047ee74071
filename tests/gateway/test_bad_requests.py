import http.client
import json
import socket

import pytest

from tests.support.server import Server


def error_of(reply, status):
    assert reply.status_code == status, reply.text
    assert reply.headers["x-request-id"]
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and isinstance(error["code"], str)
    return error


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", None),
        ("prompt", " \n"),
        ("prompt", "x" * 10_001),
        ("num_inference_steps", 0),
        ("num_inference_steps", 1001),
        ("num_inference_steps", 2.5),
        ("num_inference_steps", True),
        ("guidance_scale", float("nan")),
        ("guidance_scale", float("inf")),
        ("flow_shift", 0),
        ("seed", 2**64),
        ("seed", -2),
        ("fps", 0),
        ("deadline_s", 1e-9),
        ("size", "0x0"),
        ("size", "100000x100000"),
        ("size", "large"),
        ("width", 8),
        ("height", 10**6),
        ("num_frames", 0),
        ("num_frames", 10**6),
        ("seconds", 10**6),
        ("output_format", "gif"),
        ("response_format", "xml"),
        ("video_params", "{broken"),
    ],
)
@pytest.mark.parametrize("encoding", ["json", "form"])
def test_a_bad_value_is_refused_by_name_before_queueing(demo, field, value, encoding):
    newest = demo.get("/v1/videos?limit=1").json()["first_id"]
    fields = {"prompt": "a red circle", field: value}
    reply = demo.post("/v1/videos", data=json.dumps(fields) if encoding == "json" else fields)
    error = error_of(reply, 400)
    assert error["param"] == field and field in error["message"]
    assert demo.get("/v1/videos?limit=1").json()["first_id"] == newest


def test_a_field_the_model_cannot_honour_is_refused_unless_neutral(synthetic):
    for fields in ({"flow_shift": 3}, {"negative_prompt": "a dog"}, {"enhance_prompt": True}):
        assert error_of(synthetic.sync(**fields), 400)["code"] == "unsupported_parameter"
    neutral = synthetic.sync(n=1, true_cfg_scale=1.0, enhance_prompt="FALSE", lora={}, negative_prompt="")
    assert neutral.status_code == 200 and "X-Warnings" not in neutral.headers
    assert "x264-params" in error_of(synthetic.sync(video_codec_options={"x264-params": "a"}), 400)["message"]


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("application/json", b'{"prompt": '),
        ("application/json", b"[1]"),
        ("application/json", b'{"prompt": "\\ud800"}'),
        ("application/json", b'{"prompt": 5}'),
        ("application/json", b"[" * 10_000),
        ("application/json", b'{"prompt":' + b"[" * 975 + b"]" * 975 + b"}" + b" " * 70_000),
        ("application/json", b'{"prompt": "a", "x": [' + b"0," * 100_000 + b"0]}"),
        ("application/x-www-form-urlencoded", b"prompt=%ff"),
        ("application/x-www-form-urlencoded", b"prompt=a&prompt=b"),
        ("application/x-www-form-urlencoded", b"prompt=a&prompt[x][y]=b"),
        ("application/x-www-form-urlencoded", b"prompt=a&x" + b"[y]" * 50 + b"=1"),
        ("multipart/form-data", b"no boundary"),
        ("multipart/form-data; boundary=b", b'--b\r\nContent-Disposition: form-data; name="prompt"\r\n\r\ncut off'),
    ],
    ids=range(13),
)
def test_a_body_that_cannot_be_read(synthetic, content_type, body):
    assert error_of(synthetic.post("/v1/videos", data=body, headers={"Content-Type": content_type}), 400)["message"]


def test_unknown_routes_methods_ids_and_queries(synthetic):
    assert error_of(synthetic.get("/v1/nothing"), 404)["code"] == "not_found"
    assert error_of(synthetic.delete("/health"), 405)["code"] == "method_not_allowed"
    assert error_of(synthetic.get("/v1/videos/..%2F..%2Flock/content"), 404)["code"] == "video_not_found"
    assert error_of(synthetic.delete("/v1/videos/video_%ff"), 404)["code"] == "video_not_found"
    for name, value in {"limit": "-1", "order": "up", "after": "x"}.items():
        assert error_of(synthetic.get("/v1/videos", params={name: value}), 400)["param"] == name


@pytest.mark.parametrize("content_type", ["application/json", "multipart/form-data; boundary=b"])
def test_an_endless_body_is_cut_off_while_health_keeps_answering(synthetic, content_type):
    def chunk(data):
        return b"%x\r\n%b\r\n" % (len(data), data)

    memory = synthetic.process.memory_info().rss
    with socket.create_connection(("127.0.0.1", synthetic.port), timeout=60) as upload:
        head = (
            f"POST /v1/videos HTTP/1.1\r\nHost: localhost\r\nContent-Type: {content_type}\r\nTransfer-Encoding: chunked"
        )
        upload.sendall(f"{head}\r\n\r\n".encode())
        upload.sendall(chunk(b'--b\r\nContent-Disposition: form-data; name="input_reference"; filename="a"\r\n\r\n'))
        for _ in range(34):
            upload.sendall(chunk(b"x" * 2**20))
            assert synthetic.get("/health").status_code == 200
        reply = http.client.HTTPResponse(upload)
        reply.begin()
        assert (reply.status, json.load(reply)["error"]["code"]) == (413, "body_too_large")
    assert synthetic.process.memory_info().rss - memory < 64 * 2**20


def test_a_declared_oversize_is_refused_before_the_body_is_sent(synthetic):
    connection = http.client.HTTPConnection("127.0.0.1", synthetic.port, timeout=60)
    connection.request("POST", "/v1/videos", headers={"Content-Length": str(2**40)})
    assert connection.getresponse().status == 413
    connection.close()


def test_a_job_too_large_for_an_edge_is_refused_at_admission(tmp_path):
    stages = "stages=[{name: a, uses: [synthetic.encoder, synthetic.denoiser, synthetic.decoder]},"
    stages += " {name: b, uses: 'tests.support.stages:Invert', input: {max_bytes: 100000}}]"
    with Server(tmp_path, "synthetic", stages) as server:
        error = error_of(server.sync(size="256x256"), 400)
        assert error["code"] == "payload_too_large"
        assert "needs 988160 bytes, but only 100000 are available" in error["message"]
        assert server.frames().shape == (5, 32, 32, 3)
