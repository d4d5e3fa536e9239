"""The command and the chat example, which add a tokenizer."""

import json
import os
import signal
import subprocess
import sys

import pytest

from aioqnn.cli.app import invoke
from tests.support.needs import ROOT

TEMPLATE = "t3 t9 {% for message in messages %}{{ message.content }} {% endfor %}t8"


@pytest.fixture
def chat(copy):
    (copy / "chat_template.jinja").write_text(TEMPLATE)
    return copy


def test_the_command_streams_text_and_reports_its_rate(chat, capsys):
    assert invoke(["generate", str(chat), "t27 t5 t14", "--max-tokens", "4"]) == 0
    out, err = capsys.readouterr()
    assert out == "t7 t8 t5 t20\n"
    assert "4 tokens after a prompt of 6" in err
    assert "tokens a second" in err

    words = ["generate", str(chat), "t3 t9 t27 t5 t14 t8", "--raw", "--json"]
    assert invoke([*words, "--context-length", "9"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["text"], report["ended_by"]) == ("t7 t8 t5", "context")


def test_controls_are_spelt_out_but_not_the_spaces_and_joiners_of_a_language(chat, capsys):
    path = chat / "tokenizer.json"
    path.write_text(path.read_text().replace('"t7"', json.dumps("\xa0\u3000\u200d\x1b\x9b")))
    assert invoke(["generate", str(chat), "t27 t5 t14", "--max-tokens", "1"]) == 0
    assert capsys.readouterr().out == "\xa0\u3000\u200d\\x1b\\x9b\n"


def test_files_with_a_byte_order_mark_and_a_tokenizer_that_would_pad_and_cut(chat, capsys):
    settings = json.loads((chat / "tokenizer.json").read_text())
    settings["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    settings["padding"] = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_token": "t0"}
    settings["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_to_multiple_of": None}
    (chat / "tokenizer.json").write_text(json.dumps(settings))
    (chat / "tokenizer_config.json").write_text("{}")
    for path in [*chat.glob("*.json"), chat / "chat_template.jinja"]:
        path.write_text(path.read_text(), "utf-8-sig")
    assert invoke(["generate", str(chat), "t27 t5 t14", "--max-tokens", "4"]) == 0
    assert capsys.readouterr().out == "t7 t8 t5 t20\n"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("tokenizer.json", "version https://git-lfs", "tokenizer.json cannot be read"),
        ("chat_template.jinja", "{{ messages.__class__.__mro__ }}", "--raw"),
    ],
)
def test_files_that_the_command_cannot_use(chat, capsys, name, text, cause):
    (chat / name).write_text(text)
    assert invoke(["generate", str(chat), "t1"]) == 3
    assert cause in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_ctrl_c_stops_the_examples_answer_and_keeps_the_conversation(chat, conformance):
    def read_past(mark):
        text = ""
        while not text.endswith(mark):
            text += process.stdout.read(1) or pytest.fail(f"it ended after {text!r}")
        return text

    (chat / "chat_template.jinja").write_text(
        TEMPLATE.replace("t3", "{{ bos_token + '' }}"), "utf-8-sig"
    )
    (chat / "tokenizer_config.json").write_text('{"bos_token": "t3"}')
    environment = os.environ | conformance.environment("conformance.delay('execute', 0.1)")
    command = [sys.executable, ROOT / "examples/chat.py", chat, conformance.path]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment) as process:
        lengths = []
        for line in ("t27 t5 t14", "t1 t2"):
            read_past("> ")
            print(line, file=process.stdin, flush=True)
            read_past("t")
            process.send_signal(signal.SIGINT)
            read_past("[stopped]\n(")
            lengths.append(int(read_past(" ")))
        process.communicate("\n")
    assert process.returncode == 0
    assert lengths[0] >= 7
    assert lengths[1] >= lengths[0] + 3
