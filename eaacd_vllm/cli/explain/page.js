// Shows one step of the trace. Text enters the page only as text nodes, never as markup.
const { trace } = JSON.parse(document.getElementById("data").textContent);
const context = [...document.querySelectorAll(".token")]; // indexed by position
const answer = [...document.querySelectorAll("#answer .token")];
let current = 0;

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

const quoted = (token) => element("code", token.replaceAll("\n", "\\n"));
const chance = (logprob) => Math.exp(logprob).toPrecision(3);

function showFacts(step) {
  const facts = [
    ["Chosen", quoted(step.token)],
    ["Its chance here", chance(step.logprob)],
    ["Its plain chance", chance(step.plain_logprob)],
  ];
  if ("logprob_without_passage" in step) {
    const times = Math.exp(step.plain_logprob - step.logprob_without_passage);
    facts.push(["Without the passage", chance(step.logprob_without_passage)]);
    facts.push(["Reliance", `${Number(times.toPrecision(3))}× as likely with the passage`]);
  } else {
    facts.push(["λ, the uncertainty", step.lambda.toFixed(3)]);
  }
  facts.push(["Plain would choose", quoted(step.plain_token)]);
  facts.push(["With a chance of", chance(step.plain_token_logprob)]);
  if (step.high_group.length) {
    const masked = step.masked_positions.map((position) => quoted(context[position].textContent));
    facts.push(["Masked", ...(masked.length ? masked : ["nothing"])]);
  }
  const rows = facts.flatMap(([name, ...value]) => [element("dt", name), element("dd", ...value)]);
  document.getElementById("facts").replaceChildren(...rows);
}

function showGroups(step) {
  const table = document.getElementById("groups");
  table.hidden = !step.high_group.length; // only EAACD has groups
  const rows = [step.high_group, ...step.low_groups].map((experts, rank) => {
    const cells = [
      [rank ? "low" : "high"],
      experts.map((expert) => element("i", expert)),
      [step.reliability[rank]?.toFixed(3) ?? ""],
      [step.penalties[rank - 1]?.toPrecision(3) ?? ""],
    ];
    return element("tr", ...cells.map((cell) => element("td", ...cell)));
  });
  table.tBodies[0].replaceChildren(...rows);
}

function select(index) {
  const step = trace[index];
  if (!step) return;
  current = index;
  const masked = new Set(step.masked_positions);
  context.forEach((token, position) => token.classList.toggle("masked", masked.has(position)));
  answer.forEach((token, other) => token.setAttribute("aria-pressed", other === index));
  document.getElementById("heading").textContent = `token ${index}`;
  showFacts(step);
  showGroups(step);
}

for (const token of context) token.classList.toggle("newline", token.textContent.startsWith("\n"));
answer.forEach((token, index) => {
  for (const event of ["click", "focus"]) token.addEventListener(event, () => select(index));
});
document.addEventListener("keydown", ({ key }) => {
  answer[current + { ArrowLeft: -1, ArrowRight: 1 }[key]]?.focus();
});

// page.html#7 opens at token 7; otherwise the first change is selected, and nothing scrolls.
const firstChange = answer.findIndex((token) => token.classList.contains("changed"));
const linked = Number.parseInt(location.hash.slice(1), 10);
select(linked in trace ? linked : Math.max(firstChange, 0));
if (linked in trace) answer[linked].scrollIntoView({ block: "nearest" });
