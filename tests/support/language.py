"""What stock Transformers writes."""

from functools import cache

from stagepipe.stages.extra.rewriter import INSTRUCTIONS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def _load(model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


@cache
def stock_rewrite(prompt, max_tokens, model=SMOL, instructions=INSTRUCTIONS):
    """The greedy text, and the counts of the tokens read and written."""
    tokenizer, language_model = _load(str(model))
    if tokenizer.chat_template:
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(f"{instructions}\n\nPrompt: {prompt}\nRewritten prompt:", return_tensors="pt")
    read = inputs["input_ids"].shape[1]
    written = language_model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0, read:]
    return tokenizer.decode(written, skip_special_tokens=True).strip(), read, len(written)
