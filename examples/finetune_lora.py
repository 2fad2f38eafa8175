"""Fine-tune a transformers MoE with LoRA on its experts and its attention, and save the adapter.

Only `import moekit.hf` and `experts_implementation` differ from a plain PEFT script. The text is Python's own language
manual unless you name a file. The model must fit on one device.

    python examples/finetune_lora.py allenai/OLMoE-1B-7B-0924
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import moekit.hf  # noqa: F401


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a file to train on")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--output", default="adapter")
    args = parser.parse_args()

    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    text = args.text.read_text() if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text).input_ids, device=device)
    if len(tokens) < args.length:
        parser.error(f"the text has {len(tokens)} tokens, fewer than --length")
    windows = tokens.unfold(0, args.length, 1)

    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=dtype, device_map=device, experts_implementation="moekit", use_kernels=False
    )
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"], target_parameters=experts)
    model = get_peft_model(model, config).train()
    model.print_trainable_parameters()

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.learning_rate)
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (args.batch,))]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, args.steps) or step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
