import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envtrack.redaction import Redactor, redact
from support.processes import python
from support.runs import everything_on_disk
from support.sites import distribution, plugin

MARK = "Zq9x"
secrets = st.text(string.ascii_letters + string.digits + "-_.~+", min_size=4, max_size=40).map(
    lambda s: MARK + s + MARK
)
wild_secrets = st.text(string.printable.strip() + " é", max_size=30).map(lambda s: MARK + s + MARK)
names = st.sampled_from([
    "token", "hub_token", "hf-token", "apiKey", "api_key", "API_KEY", "key", "wandb.key", "password", "db.passwd",
    "AWS_SECRET_ACCESS_KEY", "client-secret", "auth", "PGPASSWORD", "use_auth_token", "storage.credentials", "sas",
])  # fmt: skip
TEXTS = [
    "https://user:{s}@host.example/repo.git", "https://{s}@host.example/x", "git+https://oauth2:{s}@h.example/r.git@abc",
    "postgresql+psycopg2://u:{s}@db:5432/x", "redis://:{s}@cache", "user:{s}@proxy.example:3128",
    "https://b.example/o?X-Amz-Signature={s}&x=1", "https://h.example/?a=1&code={s}", "https://h.example/f?{s}",
    "https://conda.example/t/tk-00000000-{w}/main", "Authorization: Bearer {s}",
    "{n}={s}", "--{n}={s}", "--{n} {s}", "{n}: {s}",
    "{n} = '{s} and more'", '{{"{n}": "{s}", "lr": 1}}', "{{'{n}': '{s}'}}",
    "opts=a=1,{n}={s}", "Server=x;{n}={s};Port=1", "curl -u me:{s} host", "wandb login {s}", "hf_{w}aaaaaaaaaaaa",
    "sh -c 'run --{n} {s}'", '{{\\"{n}\\": \\"{s}\\"}}', "cfg['{n}'] = \"{s}\"",
]  # fmt: skip


@pytest.mark.parametrize("template", TEXTS)
@given(secret=secrets, name=names, before=st.sampled_from(["", "ValueError: bad ", "a b\n"]))
def test_no_spelling_of_a_credential_survives_in_text(template, secret, name, before):
    word = "".join(filter(str.isalnum, secret))
    assert MARK not in redact(before + template.format(s=secret, n=name, w=word))


@given(
    secret=wild_secrets, name=names, form=st.sampled_from(["--{n} ", "-{n} ", "--{n}=", "+{n}=", "a.b.{n}=", "{n}="])
)
def test_no_spelling_of_a_credential_survives_in_a_command(secret, name, form):
    option = form.format(n=name)
    argv = ["train.py", *([option.strip(), secret] if option.endswith(" ") else [option + secret]), "--lr", "3"]
    command = Redactor(argv).command(argv)
    assert MARK not in command
    assert command.startswith("train.py ")
    assert command.endswith(" --lr 3")


@given(password=st.text(string.ascii_letters + "@/#:!$%", max_size=20))
def test_an_unescaped_password_leaves_a_url_whole(password):
    assert redact(f"https://me:{MARK}{password}{MARK}@host.example/repo") == "https://[redacted]@host.example/repo"


@pytest.mark.parametrize(
    "text",
    [
        "TOKENIZERS_PARALLELISM=false",
        "--max-tokens 512",
        "--tokenizer gpt2 --eos_token </s> --pad_token_id 0 --token-file /run/t --sort_key length",
        "--use_auth_token True --max_new_tokens=8 --num_key_value_heads 8 --token_dropout 0.1",
        "git@github.com:org/repo.git",
        "ssh://git@host.example:22/org/repo.git",
        "git+https://host.example/org/repo.git@4f1a9944bf74066b1ffe982632f20e6c687d45f1#subdirectory=a",
        "git+https://host.example:8443/org/repo.git@v1",
        "https://host.example/x?ref=main",
        "image:tag@sha256:abcdef",
        "max_split_size_mb:128,expandable_segments:True",
        "sk-learn author=me keyframes=3 monkey=patch",
        "/usr/home/page /rooted",
        "file:///data/t/a-folder-with-a-long-name/x",
    ],
)
def test_harmless_look_alikes_survive(text):
    assert redact(text) == text
    assert Redactor().command(text.split()).replace("'", "") == text


@given(st.text(max_size=200) | st.lists(st.sampled_from([*TEXTS, " ", "@", "://", "=", "\0", "\udcff"])).map("".join))
def test_any_text_comes_out_storable(text):
    assert b"\0" not in redact(text).encode()


def test_a_known_credential_is_found_wherever_it_turns_up(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0123456789abcdef" * 2)
    assert redact("refused 0123456789abcdef0123456789abcdef!") == "refused [redacted]!"


def test_home_directories_become_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", "/data/users/kim")
    text = r"/data/users/kim/a:/home/lee/b --x=/Users/jo C:\Users\al\c /data/users/kimberly file:///home/lee/d"
    assert redact(text) == r"~/a:~/b --x=~ ~\c /data/users/kimberly file://~/d"


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "piece", ["a", "a=", "://a:", "://", "-", "--token ", "token=[", 'key="', "@", "a:", "eyJ", "?", "A"]
)
def test_a_long_repetitive_value_is_handled(piece):
    """A pattern that backtracked without bound would not finish."""
    assert redact("x://@ " + piece * 20_000)


def test_nothing_secret_reaches_a_tracker_journal_or_log(sqlite_store, tmp_path):
    site = plugin(
        "leaky",
        f"""
        def fail():
            raise RuntimeError("cannot reach https://me:{MARK}error@db.example/x")

        @envtrack.hookimpl
        def envtrack_probes():
            facts = {{"svc": {{"api_key": "{MARK}name", "url": "https://h.example/?sig={MARK}query"}}}}
            return [envtrack.Probe("svc", lambda: facts), envtrack.Probe("failing", fail)]

        @envtrack.hookimpl
        def envtrack_sources():
            return [envtrack.Source("failing", fail)]
        """,
    )
    origin = {"url": f"https://x:{MARK}origin@h.example/r.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    distribution(site, "private", "1.0", origin=origin)
    done = python(
        f"""
        import subprocess, mlflow, envtrack
        subprocess.run("git init -q . && git remote add origin https://me:{MARK}git@h.example/r.git", shell=True)
        with mlflow.start_run() as run:
            envtrack.attach(run, extra={{"db": {{"password": "{MARK}extra"}}}}, variables=["*_proxy"])
        envtrack.log_environment()
        """,
        *("--hub_token", f"{MARK}argv", f"--key={MARK}argv2"),
        PYTHONPATH=site,
        HF_TOKEN=f"{MARK}variable",
        HF_ENDPOINT=f"https://me:{MARK}endpoint@h.example",
        ftp_proxy=f"http://me:{MARK}proxy@127.0.0.1:9",
    )
    recorded = everything_on_disk("journals", "mlruns") + done.stderr.encode()
    (run,) = sqlite_store.search_runs(["0"])
    ours = {name: value for name, value in {**run.data.tags, **run.data.params}.items() if name.startswith("env")}
    assert MARK not in recorded.decode(errors="replace") + repr(ours)
    for place in (
        "var.HF_TOKEN",
        "var.ftp_proxy",
        "git.remote",
        "build.private",
        "svc.url",
        "cannot reach",
        "--hub_token",
    ):
        assert place.encode() in recorded
