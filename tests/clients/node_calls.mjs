// Calls the server at argv[2] through OpenAI's Node SDK and Vercel's AI SDK, and prints what each call got as JSON.
import { createRequire } from "node:module";
import { setTimeout as sleep } from "node:timers/promises";

const require = createRequire(`${process.env.STAGEPIPE_TEST_CLIENTS}/`);
const { OpenAI } = require("openai");
const ai = require("ai");
const { createOpenAI } = require("@ai-sdk/openai");
const { createOpenAICompatible } = require("@ai-sdk/openai-compatible");

globalThis.AI_SDK_LOG_WARNINGS = false;
const [baseURL, apiKey] = process.argv.slice(2);
const openai = new OpenAI({ baseURL, apiKey });
const compatible = createOpenAICompatible({ name: "stagepipe", baseURL, apiKey });
const job = { model: "synthetic", prompt: "a cat", size: "32x32", seed: 1 };
const chat = { model: "synthetic", messages: [{ role: "user", content: "a cat" }], seed: 1, modalities: ["image"] };
const text = { prompt: "a cat", seed: 1 };
const picture = { ...text, model: compatible("synthetic"), providerOptions: { stagepipe: { modalities: ["image"] } } };

const calls = {
  openai: {
    image: async () => (await openai.images.generate(job)).data[0].b64_json,
    video: async () => {
      let video = await openai.videos.create({ ...job, seconds: "1" });
      while (["queued", "in_progress"].includes(video.status)) {
        await sleep(50);
        video = await openai.videos.retrieve(video.id);
      }
      return Buffer.from(await (await openai.videos.downloadContent(video.id)).arrayBuffer()).toString("base64");
    },
    chat: async () => (await openai.chat.completions.create(chat)).choices[0].message.content,
    chat_stream: () => openai.chat.completions.stream(chat).finalContent(),
  },
  vercel: {
    image: async () => {
      const options = { model: compatible.imageModel("synthetic"), providerOptions: { stagepipe: { seed: 1 } } };
      return (await ai.generateImage({ prompt: "a cat", size: "32x32", ...options })).image.base64;
    },
    chat: async () => (await ai.generateText(picture)).text,
    chat_stream: () => ai.streamText(picture).text,
    chat_clip: () => ai.streamText({ ...text, model: createOpenAI({ baseURL, apiKey }).chat("synthetic") }).text,
  },
};

const outcomes = {};
for (const [client, ofClient] of Object.entries(calls)) {
  outcomes[client] = {};
  for (const [name, call] of Object.entries(ofClient)) {
    try {
      outcomes[client][name] = await call();
    } catch (error) {
      outcomes[client][name] = `failed: ${error.stack}`;
    }
  }
}
console.log(JSON.stringify(outcomes));
