import os

import pytest

from replay.store.secrets import (
    is_secret_setting,
    redact,
    secrets_in_command,
    secrets_in_environment,
)

BASE64 = "/k3JhbGci0/iJIUzI1NiIsInR5cCI6Ik+pXVCJ9x"


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("PWD", "/gone/since/then", False),
        ("OLDPWD", "/gone/since/then", False),
        ("SLURM_SUBMIT_PWD", "{folder}", False),
        ("GOOGLE_APPLICATION_CREDENTIALS", "{folder}/not-yet.json", False),
        ("SSH_KEY", "~/id_ed25519", False),
        ("SECRETS_DIR", "/gone/since/then", False),
        ("PASSWORD_FILE", "passwords.txt", False),
        ("LABEL_KEY", "input_ids", False),
        ("WANDB_AUTH", "disabled", False),
        ("MYSQL_PWD", "correct-horse", True),
        ("HF_TOKEN", "correct-horse", True),
        ("WANDB_KEY", "correct-horse", True),
        ("AWS_SECRET_ACCESS_KEY", BASE64, True),
        ("AWS_SECRET_ACCESS_KEY", BASE64.replace("0/", "0"), True),
    ],
)
def test_variables(monkeypatch, tmp_path, name, value, secret):
    value = value.format(folder=tmp_path)
    monkeypatch.setattr(os, "environ", {name: value, "HOME": str(tmp_path)})
    assert secrets_in_environment() == ({value} if secret else set())


def test_options(tmp_path):
    ordinary = (
        "--use_auth_token True --text_key text --placeholder_token <toy> --ssh-key "
        f"{tmp_path} PWD=/a/b"
    ).split()
    command = [*ordinary, "--pwd", "hunter2", f"--api_key={BASE64}"]
    redacted = [redact(word, secrets_in_command(command)) for word in command]
    assert redacted == [*ordinary, "--pwd", "<redacted>", "--api_key=<redacted>"]


def test_a_models_setting_that_is_a_path_stays(tmp_path):
    assert not is_secret_setting("credentials", str(tmp_path)) and is_secret_setting(
        "credentials", BASE64
    )


@pytest.mark.parametrize(
    "text",
    [
        "password: MADEup01",
        "password: made MADE up",
        "wandb_api_key=made-up-MADE",
        "aws_secret_access_key = MADEup01",
        "export DB_PASS='MADE up'",
        "config: {'api_key': 'MADEup01', 'hf_token': 'MADE'}",
        '{"auth":{"clientSecret":"MADEup01"},"lr":1}',
        '{"log":"{\\"accessToken\\": \\"MADEup01\\"}"}',
        "Namespace(token='MADEup01', lr=0.1)",
        "key=MADEup01x7",
        "[('X-Api-Key', 'MADEup01')]",
        "['train.py', '--db-pass', 'MADE']",
        "+ python train.py --hub_token MADE --lr 1",
        "Authorization: Basic MADEup01==",
        "curl -H 'Proxy-Authorization: token MADEup01'",
        "Cookie: a=MADE; b=MADE",
        "GET https://x.example.invalid/d?se=2026&sig=MADE%2Bup&sp=r",
        "https://x.example.invalid/d?X-Amz-Signature=MADE&amp;key=MADE",
        "Server=db;Uid=me;Pwd=MADE&up;Database=runs",
        "postgres://me:MADE@up@db.example.invalid/runs",
        "  wandb_api_key ........ MADEup01",
        "│ hub_token │ MADEup01 │",
        "-----BEGIN PRIVATE KEY-----\nMADEupMADEupMADEup01\nMADE==\n-----END PRIVATE KEY-----",
        "api_key=MADEup01 was refused. Is MADEup01 right?",
    ],
)
def test_a_secret_is_known_by_its_name_in_any_spelling(text):
    redacted = redact(text, ())
    assert "MADE" not in redacted and "<redacted>" in redacted
    assert redacted.count("\n") == text.count("\n")
    assert redact(redacted, ()) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "    next_token = torch.multinomial(probs, num_samples=1)",
        "    key = self.k_proj(hidden_states)",
        "    out = attention(query=query, key=key_states, token=token)",
        "KeyError: 'input_ids'",
        "Unexpected key: bert.embeddings.LayerNorm.weight",
        "token: 49152, pad_token='<|endoftext|>', eos_token: </s>",
        "hub_token=<HUB_TOKEN>, use_auth_token=None, api_key: null",
        "forward pass: 12ms, backward_pass=failed",
        "botocore.exceptions.NoCredentialsError: Unable to locate credentials",
        "https://example.invalid:8080/data?split=train&rows=100",
    ],
)
def test_evidence_that_only_looks_secret_stays(text):
    assert redact(text, ()) == text


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        *(
            (value, True)
            for value in (
                "q8Zr2LxT0v",
                "3f2a9c1e-77b0-4d1a",
                "Tr0ub4dor&3",
                "MADE-up-value",
                BASE64,
            )
        ),
        *(
            (value, False)
            for value in ("meta-llama/Llama-3.1-8B-Instruct", "cross_entropy", "4,8,16,32,64")
        ),
        *(
            (value, False)
            for value in ("/tmp/q8Zr2LxT0v/out", "expandable_segments:True", "LlamaForCausalLM")
        ),
    ],
)
def test_a_variable_of_any_name_is_judged_by_its_value(monkeypatch, value, secret):
    monkeypatch.setattr(os, "environ", {"THING": value})
    assert (value in redact(f"using {value}", secrets_in_environment())) != secret


def test_a_dump_of_the_environment_loses_even_plain_words(monkeypatch):
    monkeypatch.setattr(os, "environ", {"THING": "correct-horse", "WORLD_SIZE": "8"})
    assert redact(str(os.environ), ()) == "{'THING': '<redacted>', 'WORLD_SIZE': '8'}"
