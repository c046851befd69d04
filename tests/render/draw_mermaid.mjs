// Has Mermaid parse and draw the diagram on standard input, with its default limits, and prints the result as JSON.
import { readFileSync } from "node:fs";
import mermaid from "mermaid";

const text = readFileSync(0, "utf8");
await mermaid.parse(text);
const { diagramType, warnings, svg } = await mermaid.render("diagram", text);
console.log(JSON.stringify({ diagramType, warnings, svg }));
