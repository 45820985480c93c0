"""An export, as transformers loads it and as the real Hugging Face client uploads it to a hub on loopback."""

import base64
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, dynamic_module_utils

from tests.architectures import CASES, LLAMA3, reference_logits, saved
from tests.model.support import FAMILIES, IDS, SMALL, VARIANTS, noisy_model
from tests.serving import serving
from tests.train.test_resuming import stop_at
from tests.train.training import GOLDEN, assert_same_weights, command, refusal, weights
from tierserve.model.architectures import hub_spec
from tierserve.model.extract import extract
from tierserve.model.module import Supernet
from tierserve.model.source import open_model
from tierserve_train.publishing.folder import publish
from tierserve_train.publishing.modeling_supernet import SupernetConfig, SupernetForCausalLM
from tierserve_train.publishing.ordinary import ordinary_config
from tierserve_train.publishing.supernet import supernet_config


@pytest.fixture(autouse=True)
def own_modules_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "model"
    command("export", trained, "--out", out)
    return out


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True, **options
    )
    assert not any(report.values())
    return model


def reference(model):
    module = Supernet(model.spec)
    module.load_state_dict({name: tensor.float() for name, tensor in model.weights.items()})
    return module


def twin(model):
    """The published class, without the trip through a folder."""
    theirs = SupernetForCausalLM(SupernetConfig(**json.loads(json.dumps(supernet_config(model.spec))))).eval()
    theirs.load_state_dict(dict(model.weights))
    return theirs


@torch.no_grad()
def assert_same_logits(model, theirs):
    ours, ids = reference(model), torch.tensor([IDS[: model.spec.seq_len]])
    for tier in model.spec.tiers:
        theirs.config.tier = tier.name
        torch.testing.assert_close(theirs(ids).logits, ours(ids, tier), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_setting_of_every_family_gives_our_logits(variant):
    model = noisy_model(VARIANTS[variant])
    assert_same_logits(model, twin(model))


def test_an_extracted_core_and_other_angles_give_our_logits():
    model = noisy_model(SMALL | {"trunk_norm": "block", "rope_theta": 50.0, "rope_rounding": "bfloat16"})
    core = extract(model, model.spec.tiers[0])
    assert_same_logits(core, twin(core))


@pytest.mark.parametrize(
    "case", ["shell", "shell_uneven", "stairformer", "matformer_hub", "fully_elastic", "standalone"]
)
def test_an_export_of_each_family_loads_and_opens_as_it_was(case, tmp_path):
    command("export", GOLDEN / case, "--out", tmp_path / "out", "--dtype", "float32")
    model = open_model(str(GOLDEN / case))
    assert_same_logits(model, load(tmp_path / "out"))
    again = open_model(str(tmp_path / "out"))
    assert again.spec.tiers == model.spec.tiers and not again.vocabulary.unapplied_settings
    torch.testing.assert_close(dict(again.weights), dict(model.weights), atol=0, rtol=0)


def test_an_export_grows_and_fine_tunes_and_its_tiers_are_named_as_in_the_server(exported, corpus, tmp_path):
    short = ("--data", corpus, "--steps", 2, "--device", "cpu", "--set=data.batch_size=2", "--set=data.valid_tokens=32")
    short += ("--set=system.tensorboard=false",)
    command("grow", exported, *short, "--out", tmp_path / "grown")
    command("export", tmp_path / "grown", "--out", tmp_path / "grown-export")
    command("run", "--init-from", tmp_path / "grown-export", *short, "--out", tmp_path / "tuned")
    command("export", tmp_path / "tuned", "--out", tmp_path / "tuned-export")
    for folder in (tmp_path / "grown-export", tmp_path / "tuned-export"):
        assert_same_logits(open_model(str(folder)), load(folder))
    widths = [load(folder, tier=tier).config.hidden_size for tier in (None, "LOW", "width_24", "max")]
    assert widths == [40, 16, 24, 40]
    with pytest.raises(ValueError, match="Unknown tier 'mid': use one of width_16, width_24"):
        load(folder, tier="mid")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_a_padded_batch_with_a_cache_generates_what_each_prompt_does_alone_with_none(family, options):
    model = twin(noisy_model(SMALL | FAMILIES[family] | {"rope_rounding": "bfloat16"}))
    model.config.tier, prompts = "low", [IDS[:7], IDS[7:9]]
    ids = torch.tensor([[0] * (7 - len(prompt)) + prompt for prompt in prompts])
    usual = {"max_new_tokens": 6, "pad_token_id": 0, "num_beams": options.get("num_beams", 1)}
    together = model.generate(ids, attention_mask=(ids > 0).long(), **usual | options)[:, 7:]
    alone = [model.generate(torch.tensor([prompt]), use_cache=False, **usual)[0, -6:] for prompt in prompts]
    assert together.tolist() == torch.stack(alone).tolist()


def test_a_model_trains_and_saves_in_transformers_and_runs_in_bfloat16(exported, tmp_path):
    model, ids = load(exported, tier="low"), torch.tensor([IDS[:16]])
    output = model(ids, labels=ids, output_hidden_states=True)
    assert output.loss.item() == pytest.approx(
        torch.nn.functional.cross_entropy(output.logits[0, :-1], ids[0, 1:]).item()
    )
    assert [state.shape for state in output.hidden_states] == [(1, 16, 16)] * 2
    output.loss.backward()
    assert model.get_parameter("blocks.0.mlp.w1.weight_0").grad.any()
    torch.testing.assert_close(
        load(exported, tier="low", dtype=torch.bfloat16)(ids).logits, output.logits, atol=0.2, rtol=0
    )
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load(tmp_path / "saved")(ids).logits, output.logits)
    assert load_file(tmp_path / "saved/model.safetensors").keys() == weights(exported).keys()


STRANGER = """
import json, sys
sys.modules["tierserve"] = sys.modules["tierserve_train"] = None  # importing either now fails
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True, tier="low")
batch = tokenizer.apply_chat_template(
    json.loads(sys.argv[2]), add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**batch, max_new_tokens=5, return_dict_in_generate=True, output_logits=True)
logprobs = model.compute_transition_scores(output.sequences, output.logits, normalize_logits=True)
print(json.dumps([output.sequences[:, batch["input_ids"].shape[1] :].tolist(), logprobs.tolist()]))
"""


def test_a_python_without_tierserve_answers_a_chat_as_the_server_does(exported, tmp_path):
    chats = [[{"role": "user", "content": text}] for text in ("Tom", "The cat saw the moon.")]
    env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    script = [sys.executable, "-c", STRANGER, exported, json.dumps(chats)]
    done = subprocess.run(script, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    with serving(exported, "--dtype", "float32") as server:
        for messages, ids, logprobs in zip(chats, *json.loads(done.stdout), strict=True):
            request = {"messages": messages, "tier": "low", "max_tokens": 5, "temperature": 0, "logprobs": True}
            (choice,) = server.http.post("/v1/chat/completions", json=request | {"return_token_ids": True}).json()[
                "choices"
            ]
            served = [token["logprob"] for token in choice["logprobs"]["content"]]
            assert served and choice["token_ids"] == ids[: len(choice["token_ids"])]
            assert served == pytest.approx(logprobs[: len(served)], abs=1e-3)


def test_any_of_the_end_tokens_ends_an_answer_and_the_rest_of_its_row_is_padding(tmp_path):
    model, prompts = noisy_model(SMALL), ["a", "bcd"]
    ids = torch.tensor([model.vocabulary.tokenizer.encode(prompts[0]).ids])
    written = twin(model).generate(ids, max_new_tokens=2)[0, -2:].tolist()
    publish(
        replace(model, vocabulary=replace(model.vocabulary, eos_ids=(0, written[1]))), tmp_path / "out", torch.float32
    )
    batch = AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)(
        prompts, padding=True, return_tensors="pt"
    )
    first = load(tmp_path / "out").generate(**batch, max_new_tokens=5)[0, 3:].tolist()
    assert first[:2] == written and set(first[2:]) == {0}


@pytest.mark.parametrize("case", CASES)
def test_an_ordinary_model_is_exported_as_its_own_architecture(case, tmp_path):
    command("export", saved(case)[1], "--out", tmp_path / "out", "--dtype", "float32")
    assert not list(tmp_path.glob("out/*.py"))
    theirs, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), IDS * 3
    for length in (19, 57):  # on both sides of the original context
        logits = theirs(torch.tensor([ids[:length]])).logits[0]
        torch.testing.assert_close(logits, reference_logits(case, ids[:length]), atol=2e-4, rtol=1e-4)
    before, after = (dict(open_model(str(folder)).weights) for folder in (saved(case)[1], tmp_path / "out"))
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_llama_3_keeps_the_spelling_of_its_angles():
    scaling = LLAMA3 | {"original_max_position_embeddings": 8192}
    config = CASES["llama"][1] | {"model_type": "llama", "head_dim": 64, "rope_theta": 5e5, "rope_scaling": scaling}
    assert ordinary_config(hub_spec(config))["rope_scaling"] == scaling


def test_a_model_that_transformers_cannot_compute_is_exported_for_tierserve_alone(tmp_path, capsys):
    model = open_model(str(saved("llama")[1]))
    publish(replace(model, spec=replace(model.spec, embedding_scale=3.0)), tmp_path / "out", torch.float32)
    assert "only tierserve" in capsys.readouterr().err and not (tmp_path / "out/config.json").exists()
    assert open_model(str(tmp_path / "out")).spec.embedding_scale == 3


def test_export_says_which_step_it_takes_and_an_extension_does_not_change_it(run, tmp_path, monkeypatch, capsys):
    def export(name, *flags):
        capsys.readouterr()
        command("export", out, "--out", tmp_path / name, "--dtype", "float32", *flags)
        return capsys.readouterr().out

    out = tmp_path / "run"
    stop_at(3, monkeypatch, *run, "--out", out)
    assert "Taking step 3 of 8 (unfinished)" in export("early")
    command(*run, "--out", out)
    assert "Taking step 8 of 8 (finished)" in export("finished")
    stop_at(10, monkeypatch, *run, "--out", out, "--steps", 16)
    said = export("extended")
    assert "Taking step 8 of 8 (finished)" in said and "since reached step 10 of 16 (unfinished)" in said
    assert_same_weights(tmp_path / "extended", tmp_path / "finished")
    assert (tmp_path / "extended/README.md").read_text().count("8 of 8 steps") == 1
    assert "Taking step 8 of 8 (finished)" in export("8", "--step", 8)
    for step in ("10", "last"):
        assert "Taking step 10 of 16" in export(step, "--step", step)
    assert_same_weights(tmp_path / "10", tmp_path / "last")
    assert not torch.equal(*(weights(tmp_path / name)["embed.weight"] for name in ("last", "finished")))
    assert "10, or last" in refusal(capsys, "export", out, "--out", tmp_path / "none", "--step", 9)
    assert "has none" in refusal(capsys, "export", tmp_path / "last", "--out", tmp_path / "none", "--step", 10)


class Hub(BaseHTTPRequestHandler):
    """One repository. Weights go by Git LFS and the rest in the commit, as on the real hub."""

    def do_GET(self):
        if self.path.startswith("/api/models/lab/net/tree/"):
            self.answer([{"type": "file", "path": path, "size": 0, "oid": "0"} for path in self.server.files])
        else:  # the client would keep some other answers in the user's own cache
            self.answer({}, 404)

    def do_PUT(self):
        self.server.blobs[self.path[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer({})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        first, *rest = map(json.loads, body.splitlines())
        if self.headers["Authorization"] != "Bearer made-up":
            self.answer({"error": "Invalid token"}, 401)
        elif self.path == "/api/repos/create":
            hub.created.append(first)
            self.answer({"url": f"{hub.url}/lab/net"}, 409 if hub.files else 200)
        elif self.path == "/api/models/lab/net/preupload/main":
            modes = {file["path"]: "lfs" if ".safetensors" in file["path"] else "regular" for file in first["files"]}
            self.answer({"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in modes]})
        elif self.path == "/lab/net.git/info/lfs/objects/batch":
            places = [each | {"actions": {"upload": {"href": f"{hub.url}/{each['oid']}"}}} for each in first["objects"]]
            self.answer({"objects": places})
        elif self.path == "/api/models/lab/net/commit/main":
            for kind, file in (line.values() for line in rest):
                if kind == "deletedFile":
                    del hub.files[file["path"]]
                else:
                    content = hub.blobs[file["oid"]] if kind == "lfsFile" else base64.b64decode(file["content"])
                    hub.files[file["path"]] = content
            self.answer({"commitUrl": f"{hub.url}/lab/net/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.answer({}, 200 if self.path == "/api/validate-yaml" else 404)

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.files, server.blobs, server.created = f"http://127.0.0.1:{server.server_port}", {}, {}, []
        for name, value in {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def is_private(request):
    return request.get("private") or request.get("visibility") == "private"


def test_an_upload_is_private_and_whole_and_leaves_nothing_of_the_model_before_it(hub, trained, tmp_path, capsys):
    command("export", trained, "--out", tmp_path / "first", "--push-to-hub", "lab/net")
    assert f"Uploaded to {hub.url}/lab/net" in capsys.readouterr().out
    assert hub.files == files_of(tmp_path / "first") and is_private(hub.created[0])
    hub.files["LICENSE"] = b"The owner's"
    command("export", saved("llama")[1], "--out", tmp_path / "second", "--push-to-hub", "lab/net")
    assert hub.files == files_of(tmp_path / "second") | {"LICENSE": b"The owner's"}


def test_a_refused_upload_keeps_the_export_and_gives_the_command_that_retries(
    hub, trained, tmp_path, monkeypatch, capsys
):
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "expired")
        message = refusal(capsys, "export", trained, "--out", tmp_path / "out", "--push-to-hub", "lab/net", "--public")
    assert "HF_TOKEN" in message
    (tmp_path / "out/README.md").write_text("# Edited\n")
    command(*message.partition("run: tierserve-train ")[2].split())
    assert hub.files == files_of(tmp_path / "out") and not is_private(hub.created[0])


def test_a_mistaken_upload_stops_before_anything_is_written_or_sent(hub, trained, exported, tmp_path, capsys):
    out = ("--out", tmp_path / "out")
    assert "OWNER/NAME" in refusal(capsys, "export", trained, *out, "--push-to-hub", "https://hub/lab/net")
    assert "add --push-to-hub" in refusal(capsys, "export", trained, *out, "--public")
    assert "Give --out" in refusal(capsys, "export", trained)
    assert "not an export" in refusal(capsys, "export", trained, "--push-to-hub", "lab/net")
    assert "leave out --license" in refusal(capsys, "export", exported, "--push-to-hub", "lab/net", "--license", "mit")
    assert not hub.created and not (tmp_path / "out").exists()
