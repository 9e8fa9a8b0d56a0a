// Continues a prompt greedily, on Pie's 0.2 interface alone. docs/components.md shows how to build it.
import { allocateResources } from "inferlet:core/common";
import { createForwardPass, inputTokens, kvCache, outputTokens } from "inferlet:core/forward";
import { getAllModels, getArguments, getModel, setReturn } from "inferlet:core/runtime";
import { getTokenizer } from "inferlet:core/tokenize";

const KV_PAGE = 0;

export const run = {
  run() {
    const [prompt, count] = getArguments();
    if (!prompt || !(Number(count) >= 0)) throw "expected two arguments: PROMPT and TOKENS";
    const model = getModel(getAllModels()[0]);
    const [queue, tokenizer, size] = [model.createQueue(), getTokenizer(model), model.getKvPageSize()];
    const tokens = [...tokenizer.tokenize(prompt)];
    const end = tokens.length + Number(count);
    const pages = allocateResources(queue, KV_PAGE, Math.ceil(end / size));
    console.log(`${tokens.length} tokens in, ${pages.length} pages`);

    for (let cached = 0; tokens.length < end; ) {
      const inputs = Uint32Array.from(tokens.slice(cached));
      const step = createForwardPass(queue);
      inputTokens(step, inputs, inputs.map((_, index) => cached + index));
      kvCache(step, pages.slice(0, Math.ceil(tokens.length / size)), ((tokens.length - 1) % size) + 1);
      outputTokens(step, Uint32Array.of(inputs.length - 1), 0);
      const result = step.execute();
      result.pollable().block();
      cached = tokens.length;
      tokens.push(...result.getTokens());
    }
    setReturn(tokenizer.detokenize(Uint32Array.from(tokens)));
  },
};
