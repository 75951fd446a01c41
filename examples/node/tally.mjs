// Calls a published function from Node, with nothing of tensord's but its schema.
//
//   python examples/node/publish.py
//   cd examples/node && npm install && node tally.mjs 1,2,3 10,20,30
//
// Like the Python client, it reads TENSORD_ADDRESS and TENSORD_TOKEN.

import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const schema = fileURLToPath(new URL("../../protos/tensord/v1/runtime.proto", import.meta.url));
const { Runtime } = grpc.loadPackageDefinition(protoLoader.loadSync(schema)).tensord.v1;

const { TENSORD_ADDRESS = "localhost:7470", TENSORD_TOKEN } = process.env;
const runtime = new Runtime(TENSORD_ADDRESS, grpc.credentials.createInsecure());
const metadata = new grpc.Metadata();
if (TENSORD_TOKEN) metadata.set("authorization", `Bearer ${TENSORD_TOKEN}`);

const call = (method, request) => promisify(runtime[method]).call(runtime, request, metadata);

async function tally(session, floats) {
  const tensor = { dtype: "float32", shape: [floats.length], floats };
  const { namedOutputs } = await call("Run", {
    session,
    model: "tally",
    namedInputs: { x: { value: { tensor } } },
    asNumbers: true,
  });
  return namedOutputs.output.tensor.floats;
}

async function main(rows) {
  // The function's state lives in this session, which starts from the publisher's variables.
  const { session } = await call("CreateSession", {});
  try {
    for (const row of rows) {
      console.log(JSON.stringify(await tally(session, row.split(",").map(Number))));
    }
  } finally {
    await call("CloseSession", { session });
  }
}

try {
  await main(process.argv.slice(2));
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  runtime.close();
}
