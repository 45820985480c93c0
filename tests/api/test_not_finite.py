"""A model whose weights are finite, but overflow at its top tier."""

import shutil

from safetensors.torch import load_file, save_file

from tests.serving import SHELL, serving


def test_the_request_fails_alone_and_is_counted(tmp_path):
    folder = shutil.copytree(SHELL, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["final_norm.weight"][:] = 3e38
    save_file(weights, folder / "model.safetensors")
    with serving(folder, "--dtype", "float32", "--no-calibrate", "--kv-cache-mb", 8) as server:

        def complete(tier, **fields):
            body = {"prompt": "The cat", "tier": tier, "max_tokens": 4, "temperature": 0, **fields}
            return server.http.post("/v1/completions", json=body)

        before = complete("low").json()["choices"][0]["text"]
        for fields in ({}, {"echo": True, "logprobs": 1}, {"structured_outputs": {"regex": "a+"}}):
            failed = complete("max", **fields)
            assert (failed.status_code, failed.json()["error"]["code"]) == (500, "logits_not_finite")
        assert "logits_not_finite" in complete("max", stream=True).text
        assert complete("low").json()["choices"][0]["text"] == before
        assert server.metric("non_finite_logits_total", tier="max") == 4
