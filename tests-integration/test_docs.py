"""The docs' Python samples run as they are written, and their links lead somewhere."""

import re
import textwrap
from pathlib import Path

import pytest
from torch import distributed as dist

ROOT = Path(__file__).parents[1]
PAGES = {
    str(page.relative_to(ROOT)): page.read_text()
    for pattern in ("README.md", "docs/*.md", "packages/*/README.md")
    for page in sorted(ROOT.glob(pattern))
}
MARKS = {
    "docs/transformers.md": pytest.mark.slow,
}

FENCE = re.compile(r"^ *```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *```$", re.MULTILINE)
HUB_NAME = re.compile(r'"([\w-]+/[\w.]+-[\w.-]+)"')  # as in "Qwen/Qwen3-30B-A3B"


def samples(text):
    """Each Python block, after as many empty lines as make a traceback point at its place in the page."""
    blocks = [block for block in FENCE.finditer(text) if block["language"] == "python"]
    return ["\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"]) for block in blocks]


def save_tiny_model(folder):
    """A random Qwen3-MoE, and a tokenizer of single bytes."""
    import tokenizers
    import transformers

    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder)
    vocabulary = {letter: i for i, letter in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)


@pytest.fixture
def one_process_group(tmp_path, monkeypatch):
    """As under `torchrun` with one process. A sample that starts a group gets this one."""
    env = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store")), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", lambda *args, **kwargs: None)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=MARKS.get(page, ())) for page in PAGES if samples(PAGES[page])]
)
def test_samples_run(page, tmp_path, monkeypatch, request):
    """A page's blocks share their names. A local folder with a hub model's name is loaded in its place."""
    blocks = samples(PAGES[page])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in set(HUB_NAME.findall("".join(blocks))):
        save_tiny_model(name)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        if re.search(r"torch\.distributed|import distributed", block):
            request.getfixturevalue("one_process_group")
        exec(compile(block, ROOT / page, "exec"), namespace)


def anchors(path):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", PAGES[page]))
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)", prose):
        path = (ROOT / page).parent / file if file else ROOT / page
        assert path.exists(), f"there is no {file}"
        assert not anchor or anchor in anchors(path), f"{path.name} has no heading #{anchor}"
