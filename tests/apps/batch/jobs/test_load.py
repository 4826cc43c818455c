import json
from itertools import pairwise

import pandas as pd
import pytest
from PIL import Image

from omni_pipelines import Job, JobFileError, load_jobs
from omni_pipelines.apps.cli import main
from omni_pipelines.dialects.columns import COLUMNS, column_of
from omni_pipelines.spec.modes import MODES, parameters_of

PROMPT = 'a café, "red" cube;\nleft'
EXPECTED = [
    Job("one.png", "image", {"prompt": PROMPT, "seed": 1, "guidance_scale": 2.5, "width": 512}),
    Job("007.png", "image", {"prompt": "no", "seed": 1024}),
]
CELL = '"a café, ""red"" cube;\nleft"'
TABLE = f"name,prompt,seed,guidance_scale,width\none,{CELL},1,2.5,512\n007,no,1024,,\n"
ROWS = [{"name": job.name[:-4], **job.arguments} for job in EXPECTED]
YAML = f"- name: one\n  prompt: {json.dumps(PROMPT)}\n  seed: 1\n  guidance: 2.5\n  width: 512.0\n"
YAML += "- {name: 007, prompt: no, seed: 1024, width: ~}\n"
FORMS = {
    "plain.csv": TABLE.encode(),
    "bom-crlf.csv": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.csv": TABLE.encode("utf-16"),
    "windows.csv": TABLE.encode("cp1252"),
    "german.csv": f"sep=;\nName;Prompt;Seed;Guidance Scale;Width\none;{CELL};1;2,5;512,0\n007;no;1 024;;\n".encode(),
    "title.CSV": b"My jobs,,\n\n NAME , prompt,seed,guidanceScale,width,,# note\n"
    + f',,,\none, {CELL},1,2.5,512.0,,hi\n\n007,no,"1,024"'.encode(),
    "tabs.tsv": f"name\tprompt\tseed\tguidance\twidth\none\t{CELL}\t1\t2.5\t512\n007\tno\t'1024\n".encode(),
    "list.json": json.dumps(ROWS).encode("utf-16"),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "pandas.csv": f",name,prompt,seed,guidance,width\n0,one,{CELL},1,2.5,512.0\n1,007,no,1024,,\n".encode(),
    "list.yaml": YAML.encode(),
    "table.parquet": pd.DataFrame(ROWS).to_parquet(),
    "pasted.csv": f"```csv\n{TABLE}```\n".encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_jobs(load, name):
    assert load(name, FORMS[name]) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", " a cube, red \r\n\r\n#1 cone; blue\r\n"), ("a.csv", 'Prompt\na cube, red\n"#1 cone; blue"\n')],
)
def test_a_single_column_keeps_its_commas(load, name, content):
    assert [job.arguments["prompt"] for job in load(name, content)] == ["a cube, red", "#1 cone; blue"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,widht\na,1", r"a.csv, line 1: 'widht' is not a column. Did you mean `width`\?"),
        ("a.csv", "promt,seed\na,1", "Did you mean `prompt`"),
        ("a.csv", "a cube,1\na cone,2", "needs a header"),
        ("a.csv", "prompt,steps,num_steps\na,1,2", "`num_inference_steps` is given twice"),
        ("a.csv", 'prompt,seed\n"a\nb",1\nred, cube,2', "line 4: '2' stands under no header"),
        ("a.csv", 'prompt,seed\n"a,1\nb,2', "line 2: .* has to end with one"),
        ("a.csv", "prompt,seed\na,1.23457E+11", "line 2: `seed` has lost its last digits"),
        ("a.csv", "prompt;width\na;1.000", "could be 1 or 1000"),
        ("a.csv", "prompt,width\na,51.5\nb,0\n,16", "(?s)line 2.*whole.*line 3.*greater than 0.*line 4.*no `prompt`"),
        ("a.csv", "prompt,image\na,gone.png", "line 2: `image`: there is no file"),
        ("a.csv", "name,prompt\nCube,a\ncube.jpg,b", "line 3: The name 'cube' is taken by .*line 2"),
        ("a.csv", "name,prompt,frames\na.png,b,5", "cannot end in .png"),
        ("a.csv", "prompt,chunk_size\na,4", "`chunk_size` does not apply to image"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": }', "line 2: not valid JSON"),
        ("a.json", '{"prompt": "a"}\n{"prompt": "b"}', "name the file .jsonl"),
        ("a.json", '{"prompt": "a", "prompt": "b"}', "given twice"),
        ("a.json", '[{"prompt": ["a", "b"]}, 3]', "(?s)item 1.*one prompt.*item 2"),
        ("a.json", '{"prompt": "a", "seed": true}', "whole number"),
        ("a.json", '{"prompt": "a", "model_mode": "text2img"}', "`model_mode` should be"),
        ("a.json", '{"prompt": "a", "show_input": true}', "can only be false"),
        ("a.json", '{"prompt": "a", "pickle_file": "a.pkl"}', "does not have"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.yaml", "- prompt: a\n- prompt: a: b", "line 2: not valid YAML"),
        ("a.yaml", "prompt: a\nprompt: b", "given twice"),
        ("a.yaml", "prompt: !!python/object/apply:os.getcwd []", "one prompt"),
        ("a.yaml", "- prompt: the #1 cube", "for a comment"),
        (
            "a.yaml",
            "prompt: {a: &a [x], " + ", ".join(f"{b}: &{b} [{f'*{a}, ' * 9}]" for a, b in pairwise("abcdefghij")) + "}",
            "too large",
        ),
        ("a.csv", "prompt,negative_prompt\na cube, studio lighting", "may be part of the text before it"),
        ("a.csv", "prompt,seed\n#N/A,1", "error message"),
        ("a.csv", "prompt,name\na,b.mov", "ends in .mov"),
        ("a.txt", bytes(range(256)), "Save it as UTF-8"),
        ("a.parquet", b"PAR1 cut short", "cannot be read as Parquet"),
        ("a.txt", "a cube --ar 16:9", "The flag --ar is not one of"),
        ("a.txt", "a cube --s 250", "steps to kohya and style to Midjourney"),
        ("a.txt", "#a cube\n// a cone", "(?s)line 1: This may be a comment.*line 2: This may be a comment"),
        ("a.txt", "Negative prompt: fog", "no prompt above it"),
        ("a.txt", "a cube,\nat dusk\nNegative prompt: fog", "line 2: The line above may be part of this prompt"),
        ("a.txt", "a cube\nSteps: 9, Sampler: DDIM, Clip skip: 2", "cannot set Sampler, Clip skip"),
        ("a.txt", "a cube --seed 1\nSteps: 9, Seed: 2", "`seed` a second time"),
        ("a.csv", 'prompt\n"a cube\nNegative prompt: fog"', "holds a web UI's image info"),
        ("a.csv", "prompt,size\na,512", "should be WIDTHxHEIGHT"),
        ("a.csv", "prompt,size,width\na,64x32,96", "`size` differs"),
        ("a.csv", "prompt,n,seconds,Clip skip\na,2,3,1", "`count`.*`frames`.*cannot set that.*`label:`"),
        ("a.json", '{"prompt": "a", "name_template": "{cfg}", "grid": {"cfg": [1, 2]}}', "Did you mean `guidance`"),
        ("a.yaml", "shape: cube\nprompt_template: {shape}", "Put it in quotes"),
        ("a.txt", "--prompt a --sampler_name Euler", "line 1: The flag --sampler_name is not one of"),
        ("a.csv", "prompt,sead,widht,cfg,sampler\na,1,2,3,4", "`seed`.*`width`.*`guidance`.*'sampler' is not a column"),
        ("a.csv", "prompt,class,class\na,1,2", "`class` is given twice"),
        ("a.csv", "prompt,steps\na,abc\nb,1,2\nc,xyz", "(?s)line 2.*line 3.*line 4"),
        ("a.csv", "product, blur, depth", "needs a header"),
        ("a.json", '{"prompt": NaN}', "no `prompt`"),
        ("a.xlsx", "PK", "should end in .txt"),
        ("a.txt", "\n", "no jobs"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_faults_are_named_with_their_place(load, name, content, message):
    with pytest.raises(JobFileError, match=message):
        load(name, content)


def test_defaults_fill_only_what_a_job_leaves_out(load):
    rows = "prompt,width,pipeline\na,32,\nb,,image\n"
    clip, image = load("a.csv", rows, width=64, frames=5, seed=3)
    assert (clip.pipeline, clip.arguments) == ("video", {"prompt": "a", "seed": 3, "num_frames": 5, "width": 32})
    assert image.arguments == {"prompt": "b", "seed": 3, "width": 64}
    with pytest.raises(JobFileError, match="`edge_threshold` applies to none"):
        load("a.csv", rows, edge_threshold="low")


def test_names_and_seeds_survive_new_rows_and_repeats_differ(load):
    before, after = load("a.txt", "cube\ncone\ncube"), load("a.txt", "sphere\ncube\ncube\ncone")
    assert all(job in after for job in before)
    assert len({job.arguments["seed"] for job in after}) == 4
    sweep = load("a.csv", "prompt,guidance,count\ncube,2,\ncube,3,2")
    assert [job.arguments["seed"] - sweep[0].arguments["seed"] for job in sweep] == [0, 0, 1]


@pytest.mark.parametrize(
    "name", ["../up", "/etc/x", "a/../../b", "a//b", "a\\b", "..", ".lock", "NUL", "a\0b", "é" * 300, "c:d", "-rf"]
)
def test_names_stay_in_the_folder(tmp_path, name):
    (job,) = load_jobs({"prompt": "a", "name": name})
    (tmp_path / job.name).touch()
    assert [path.name for path in tmp_path.iterdir()] == [job.name]
    assert job.name[0] not in ".-" and job.name != "NUL.png" and not set(job.name) & set("\\:")
    assert load_jobs([job]) == [job]


def test_framework_files_through_a_glob_with_paths_from_the_file(tmp_path):
    (tmp_path / "jobs").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "first.png")
    (tmp_path / "caption.json").write_text('{"subject": "cube"}')
    (tmp_path / "jobs" / "base.yaml").write_text("num_steps: 7\nshift: 3\n")
    files = {
        "a": {"model_mode": "text2image", "prompt": "a", "extra": {"any": 1}, "resolution": "480", "num_frames": 1},
        "b": {
            "prompt_path": "..\\caption.json",
            "vision_path": "../first.png",
            "defaults_file": "base.yaml",
            "shift": 5,
        },
        "c": {
            "model_mode": "wam",
            "prompt": "c",
            "vision_path": "../first.png",
            "domain_name": "umi",
            "image_size": 480,
        },
        "d": {
            "model_mode": "video2video",
            "prompt": "d",
            "blur": {"control_path": "../first.png"},
            "aspect_ratio": "4,3",
        },
    }
    files["d"] |= {"negative_metadata_mode": "none", "negative_prompt_keep_metadata": False}
    for name, job in files.items():
        (tmp_path / "jobs" / f"{name}.json").write_text(json.dumps({"name": name, "seed": 0, **job}))
    first = str(tmp_path / "first.png")
    expected = [
        ("a.png", "image", {"prompt": "a", "height": 640, "width": 640}),
        (
            "b.mp4",
            "video",
            {"prompt": '{"subject": "cube"}', "image": first, "num_inference_steps": 7, "flow_shift": 5},
        ),
        (
            "c.mp4",
            "action",
            {"prompt": "c", "image": first, "domain_name": "umi", "mode": "policy", "resolution_tier": 480},
        ),
        (
            "d.mp4",
            "transfer",
            {"prompt": "d", "controls": {"blur": first}, "fps": 24, "max_frames": 5000, "add_negative_template": False},
        ),
    ]
    assert load_jobs(f"{tmp_path}/jobs/*.json") == [
        Job(name, mode, given | {"seed": 0}) for name, mode, given in expected
    ]


def test_dry_run_prints_a_job_file_of_the_same_jobs(load, tmp_path, capsys):
    jobs = load("a.txt", "cube\ncube\nçône", steps=3)
    assert main(["batch", str(tmp_path / "a.txt"), "--dry-run", "--steps", "3", "-o", str(tmp_path / "out")]) == 0
    assert load("again.jsonl", capsys.readouterr().out) == jobs
    assert not (tmp_path / "out").exists()


def test_every_plain_argument_of_a_pipeline_is_a_column():
    not_data = {
        "generator",
        "guider",
        "judge",
        "best_of",
        "cancel",
        "session",
        "cache_salt",
        "step_cache",
        "output_type",
        "return_dict",
        "save_to",
        "save_metadata",
    }
    names = {name for mode in MODES for name in parameters_of(mode)}
    settings = {name for name in names - not_data if "latents" not in name and "callback" not in name}
    assert {column_of(name) for name in settings} <= COLUMNS.keys()


def test_what_says_that_a_job_is_an_image(load):
    jobs = load("a.csv", "Prompt\nname,prompt,sound,frames\na,a,no,1\nb.png,b,,\nc,c,,\n", frames=9)
    assert [job.name for job in jobs] == ["a.png", "b.png", "c.mp4"]


def test_an_empty_negative_prompt_and_a_caption_in_yaml(load):
    (job,) = load(
        "a.yaml", 'negative_prompt: ""\nprompt: {ratio: 16:9, sound: no, count: 2} # a note', negative_prompt="blur"
    )
    assert job.arguments["negative_prompt"] == ""
    assert json.loads(job.arguments["prompt"]) == {"ratio": "16:9", "sound": "no", "count": 2}


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("parti.tsv", "Prompt\tCategory\tChallenge\tNote\na cube\tAbstract\tBasic\t\n", ["Category", "Challenge"]),
        ("drawbench.csv", "Prompts,Category\na cube,Colors\n", ["Category"]),
        ("geneval.jsonl", '{"tag": "colors", "include": [{"count": 1}], "prompt": "a cube"}', ["tag", "include"]),
        ("vbench.json", '[{"prompt_en": "a cube", "dimension": ["color"]}]', ["dimension"]),
        ("coco.csv", "image_id,caption\n7,a cube\n", ["image_id"]),
        ("both.csv", "prompt_id,prompt,caption,country,weight\n1,a cube,b,c,d\n", None),
    ],
)
@pytest.mark.filterwarnings("error")
def test_other_columns_are_labels(load, name, content, labels):
    (job,) = load(name, content)
    assert load_jobs([job]) == [job]
    assert job.arguments["prompt"] == "a cube"
    assert list(job.labels) == (labels or ["prompt_id", "caption", "country", "weight"])
    assert job.name == load_jobs({"prompt": "a cube"})[0].name  # A label can be edited without a new render.


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"prompt": "a", "negative_prompt": NaN, "seed": NaN, "class": NaN}'),
        ("a.csv", "prompt,negative_prompt,seed,class\na,nan,NaN,NaN"),
        ("a.yaml", "prompt: a\nnegative_prompt: .nan"),
    ],
)
def test_nan_is_an_empty_cell(load, name, content):
    assert load(name, content) == load_jobs({"prompt": "a"})


def test_a_prompt_list_with_comments_and_flags(load):
    lines = [
        "# first try",
        '--prompt "a \\"red\\" cube --not a flag" --seed 1 --steps 20 --cfg_scale 3.5',
        "a cat's cone --n low quality --w 64 --d 2",
        "a cube -- and a cone",
    ]
    first, second, third = (job.arguments for job in load("a.txt", "\n".join(lines)))
    assert first == {"prompt": 'a "red" cube --not a flag', "seed": 1, "num_inference_steps": 20, "guidance_scale": 3.5}
    assert second == {"prompt": "a cat's cone", "negative_prompt": "low quality", "width": 64, "seed": 2}
    assert third["prompt"] == lines[3]
    assert load("a.txt", '--prompt "#hash --ar 16:9"')[0].arguments["prompt"] == "#hash --ar 16:9"


def test_a_web_uis_image_info_is_one_job(load):
    text = "a fox\nNegative prompt: fog, rain\nSteps: 7, CFG scale: 2.5, Seed: 11, Size: 96x48\n"
    text += "an owl\n negative prompt:\n\nSteps: a stone stair\n\na hare\nSeed: 3\n"
    fox, owl, stair, hare = (job.arguments for job in load("a.txt", text, seed=0))
    settings = {"num_inference_steps": 7, "guidance_scale": 2.5, "seed": 11, "width": 96, "height": 48}
    assert fox == {"prompt": "a fox", "negative_prompt": "fog, rain", **settings}
    assert owl == {"prompt": "an owl", "negative_prompt": "", "seed": 0}
    assert (stair, hare) == ({"prompt": "Steps: a stone stair", "seed": 0}, {"prompt": "a hare", "seed": 3})


def test_size_is_in_pixels_unless_it_describes_the_subject(load):
    jobs = load("a.csv", "prompt,prompt_template,Size\na,,96 × 48\nb,,large\n,a size {size} shoe,42\n", height=16)
    assert [(job.arguments.get("width"), job.arguments["height"], job.labels) for job in jobs] == [
        (96, 48, {}),
        (None, 16, {"Size": "large"}),
        (None, 16, {"Size": "42"}),
    ]
    assert load_jobs([job.as_row() for job in jobs]) == jobs


def test_a_parquet_file_is_bounded_by_what_it_unpacks_to(load, monkeypatch):
    content = pd.DataFrame({"prompt": ["y" * 5000] * 100}).to_parquet()
    monkeypatch.setenv("OMNI_MAX_FILE_BYTES", "100000")
    assert len(content) < 100_000
    with pytest.raises(JobFileError, match=r"unpacked.*OMNI_MAX_FILE_BYTES"):
        load("a.parquet", content)


def test_a_defaults_file_gives_its_labels_too(load, tmp_path):
    (tmp_path / "base.json").write_text('{"steps": 2, "set": "toys", "hue": "red"}')
    (job,) = load("a.json", '{"prompt": "a", "hue": "blue", "defaults_file": "base.json"}')
    assert job.labels == {"set": "toys", "hue": "blue"}


def test_quotes_in_a_tsv_are_text_unless_a_spreadsheet_wrote_them(load):
    for cell in ('"OPEN" on a door', '"""OPEN"" on a door"'):
        assert load("a.tsv", f"prompt\tseed\n{cell}\t1\n")[0].arguments["prompt"] == '"OPEN" on a door'


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["café", "¿ÁÉÍÓÚ ñ?", "é赤кубאבג", "🎉🎉 ✨ (((a:1.2))) ♥♥♥", "{}[]<>|~^é", "GIF89a"])
def test_unicode_is_read_without_a_word_however_odd_the_text(load, text, encoding):
    assert load("a.txt", text.encode(encoding))[0].arguments["prompt"] == text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *(
            ("cp1252", text)
            for text in ("a naïve painting of a cat", "à la carte", "ação, coração à mão", "“a cube” – 5€")
        ),
        ("cp1250", "żółty stożek na białej podłodze"),
        ("cp1251", "синий шар в траве"),
        ("cp1253", "μια μπλε σφαίρα στο γρασίδι"),
        ("cp1255", "כדור כחול על הדשא"),
        ("cp932", "草の上の青い球"),
        ("cp949", "잔디 위의 파란 공"),
        ("gbk", "草地上的蓝色球体"),
        ("cp950", "草地上的藍色球體"),
    ],
)
def test_a_code_page_is_detected_and_named(load, encoding, text):
    with pytest.warns(UserWarning, match="is not Unicode, so it was read as") as caught:
        assert load("a.txt", text.encode(encoding))[0].arguments["prompt"] == text
    assert len(caught) == 1


def test_a_data_frame_and_a_generator():
    frame = pd.DataFrame({"prompt": ["a", "b"], "seed": [2**60 + 1, 2], "steps": [3, None], "class": ["x", None]})
    rows = [{"prompt": "a", "seed": 2**60 + 1, "steps": 3, "class": "x"}, {"prompt": "b", "seed": 2}]
    assert load_jobs(frame) == load_jobs(frame.convert_dtypes()) == load_jobs(iter(rows))
