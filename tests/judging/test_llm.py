"""Vision LLMs as judges, against transformers' logits."""

import pickle

import pytest
import torch
import transformers
from packaging.version import Version

from omni_models.vision.tower import VisionTower
from omni_pipelines import ArgumentError, CheckpointError, Cosmos3ImagePipeline, Judge, LimitError, TextPipeline
from omni_pipelines.judging.identity import identify_judge
from omni_pipelines.judging.questions import ONE_TO_FIVE, QUESTIONS, YES_OR_NO, read_questions
from omni_pipelines.judging.samples import Brief, as_pil
from omni_pipelines.media.read import read_video
from omni_pipelines.media.video_reader import Shown
from tests.helpers.checkpoints import quiet
from tests.helpers.llms import load_llm
from tests.helpers.media import smooth_frames, write_clip
from tests.helpers.seeing import chat_about, noise_picture, oracle_inputs, stock_seer

IMAGE, VIDEO = noise_picture(30, 41), [noise_picture(8, 12, seed) for seed in range(4)]
IS_IT, RATE_IT = "Is this {prompt} in {colour}?", "Rate {prompt} from 1 to 5."
SMALL = {"height": 32, "width": 32, "num_inference_steps": 1, "seed": 0}


def stock_score(folder, family, sample, question, worth):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder if "-" in family else folder / "text_tokenizer")
    with torch.no_grad():
        logits = stock_seer(folder)(**oracle_inputs(folder, family, chat_about(sample, question))).logits[0, -1]
    chances = logits.softmax(0)[[tokenizer.encode(answer, add_special_tokens=False)[0] for answer in worth]]
    return float(chances @ torch.tensor(list(worth.values())) / chances.sum())


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl", "qwen3.5-vl", "nano", "edge"])
def test_scores_equal_those_from_transformers_logits(seeing_folder, family):
    if family == "qwen2.5-vl" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("Before 5.27, transformers gives the text after a long video positions that lie inside the video.")
    folder, samples = seeing_folder(family), [IMAGE, VIDEO]
    model = folder if "-" in family else Cosmos3ImagePipeline.from_pretrained(folder)
    cases = {
        IS_IT: ("Is this a cube in red?\nAnswer Yes or No.", {"Yes": 1.0, "yes": 1, "No": 0, "no": 0}),
        RATE_IT: (
            "Rate a cube from 1 to 5.\nAnswer with one digit from 1 to 5.",
            {"1": 0, "2": 0.25, "3": 0.5, "4": 0.75, "5": 1},
        ),
    }
    for ask, (question, worth) in cases.items():
        scores = Judge.from_pretrained(model, ask=ask)(samples, "a cube", labels={"colour": "red"})
        expected = [stock_score(folder, family, sample, question, worth) for sample in samples]
        assert scores == pytest.approx(expected, abs=1e-4)
        assert abs(scores[0] - scores[1]) > 1e-3


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3.5-vl"])
def test_several_questions_share_a_samples_prefix_and_the_lowest_counts(seeing_folder, family, monkeypatch):
    llm = load_llm(seeing_folder(family), {"tokens_per_block": 8})  # A hybrid model saves no prefix below a page.
    images = [IMAGE, noise_picture(30, 41, 1)]
    questions = ["Is it red?", "Does it have a cube?", RATE_IT]
    alone = [Judge.from_pretrained(llm, ask=ask)(images, "a cube") for ask in questions]
    llm.clear_cache()
    calls, forward = [], VisionTower.forward
    monkeypatch.setattr(VisionTower, "forward", lambda tower, x, how: calls.append(x) or forward(tower, x, how))
    together = Judge.from_pretrained(llm, ask=questions)(images, "a cube")
    assert together == pytest.approx(list(map(min, *alone)), abs=1e-5)
    assert len(calls) == len(images)
    assert llm.kv_cache_stats.cached_pages  # The cache of a user's own model is left alone.


def test_a_judge_keeps_no_cache_and_sees_a_videos_rate(seeing_folder):
    judge = pickle.loads(pickle.dumps(Judge.from_pretrained(seeing_folder("qwen3-vl"), ask="Is it fast?")))
    assert judge([VIDEO], "a", fps=1) != judge([VIDEO], "a", fps=2) == judge([VIDEO], "a")
    assert judge.scorer.llm.kv_cache_stats.cached_pages == 0


def test_a_file_scores_as_its_frames_do_and_a_long_one_is_refused_unread(seeing_folder, tmp_path, monkeypatch):
    judge = Judge.from_pretrained(seeing_folder("qwen3-vl"))
    write_clip(path := tmp_path / "a.mp4", smooth_frames(9), fps=4)
    frames = [as_pil(frame) for frame in read_video(path).frames()]
    assert judge(path, "a") == pytest.approx(judge([frames], "a", fps=4), abs=1e-6)
    monkeypatch.setenv("OMNI_MAX_CHAT_FRAMES", "8")
    monkeypatch.setattr(Shown, "pixels", None)
    with pytest.raises(LimitError, match="frames"):
        judge(path, "a")


def test_questions_and_prompts_have_limits():
    for ask in (["Is it?"] * 33, "Is it?" * 20_000):
        with pytest.raises(LimitError, match="`ask` has"):
            read_questions(ask)
    with pytest.raises(LimitError, match="`ask`, filled,"):
        read_questions("Is it {prompt}?" * 5000)[0].text_for(Brief("a" * 90_000))
    with pytest.raises(LimitError, match="`prompts` has"):
        Judge.from_pretrained("mini-judge")(IMAGE, "a red cube " * 10_000)


def test_thinking_is_off_whatever_the_template_does(seeing_folder):
    llm = TextPipeline.from_pretrained(seeing_folder("qwen3-vl"))
    template = llm.tokenizer.chat_template

    def score_with(ending):
        llm.tokenizer.chat_template = template + ending
        return Judge.from_pretrained(llm, ask="Is it?")(IMAGE, "a")

    assert score_with("{{ '<think>\n' }}") == pytest.approx(score_with("{{ '<think>\n\n</think>\n\n' }}"), abs=1e-5)


def test_the_reasoner_uses_the_pipelines_own_weights_streamed_or_not(seeing_folder):
    pipe = quiet(Cosmos3ImagePipeline.from_pretrained(seeing_folder("nano")))
    judge = Judge.from_pretrained(pipe, ask="Is this {prompt}?")
    result = pipe("a cube", judge=judge, best_of=2, **SMALL)
    (kept,) = judge.scorer._kept.values()
    assert {x.data_ptr() for x in kept.llm.model.parameters()} <= {x.data_ptr() for x in pipe.transformer.parameters()}

    lean = quiet(Cosmos3ImagePipeline.from_pretrained(seeing_folder("nano"), low_memory=True))
    streamed = Judge.from_pretrained(lean, ask="Is this {prompt}?")
    assert lean("a cube", judge=streamed, best_of=2, **SMALL).scores == pytest.approx(result.scores, abs=1e-4)
    assert not streamed.scorer._kept and identify_judge(streamed) == identify_judge(judge)


def test_a_named_model_has_one_identity_loaded_or_not(seeing_folder):
    name, other = str(seeing_folder("qwen3-vl")), str(seeing_folder("qwen2.5-vl"))
    assert identify_judge(Judge.from_pretrained(name, ask="physics")) == identify_judge(name, ask=("physics",))
    variants = [(name, None), (name, "physics"), (other, None), ("reasoner", None), ("reasoner", "physics")]
    assert len({identify_judge(model, ask=ask)["digest"] for model, ask in variants}) == len(variants)


def test_a_model_that_cannot_see_is_refused(ours):
    for model in ("mini-text", "mini", ours("mini"), TextPipeline.from_pretrained("mini-text")):
        with pytest.raises(CheckpointError, match="no vision tower"):
            Judge.from_pretrained(model)


@pytest.mark.parametrize(
    ("ask", "scale"),
    [
        ("adherence", YES_OR_NO),
        ("physics", ONE_TO_FIVE),
        ("Are there 1 to 5 cubes?", YES_OR_NO),
        ("Can a person sit on it?", YES_OR_NO),
        ("What matters is the colour. Is it red?", YES_OR_NO),
        ("Is it sharp? Give it 1-5.", ONE_TO_FIVE),
        ("How sharp is it, from 1 (blurred) to 5 (crisp)?", ONE_TO_FIVE),
        ("Can you rate it between 1 and 5?", ONE_TO_FIVE),
    ],
)
def test_a_question_shows_its_scale(ask, scale):
    assert read_questions(ask)[0].scale == scale
    assert read_questions(ask)[0].template == QUESTIONS.get(ask, ask)


@pytest.mark.parametrize("ask", ["", "physic", "What colour is it?", "Rate it from 1 to 10.", [], [3]])
def test_a_question_without_such_an_answer_is_refused(ask):
    with pytest.raises(ArgumentError, match="`ask` should be"):
        read_questions(ask)


def test_fields_are_filled_once_and_a_missing_label_is_an_error():
    (question,) = read_questions("Is {prompt} a {main colour} {{thing}} number {n}?")
    text = question.text_for(Brief('{"a": "{n}"}', {"main colour": "red", "n": 0}))
    assert text.startswith('Is {"a": "{n}"} a red {thing} number 0?')
    with pytest.raises(
        ArgumentError, match=r"has \{main colour\}, but the sample has no such label. It has \{n\}, \{p"
    ):
        question.text_for(Brief("a", {"n": 1}))
