// Gradio runs this once, with `element` as the photo picker. Its own file input would store each photo on the server.
const MOST_THUMBNAILS = 12;
const picker = element.querySelector("#picker");
const part = (id) => document.getElementById(id);
const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
let photos = [];
let asking = new AbortController();
let askedWith = "";

// An answer must never stand beside other photos or another place than its own.
function forget() {
  asking.abort();
  asking = new AbortController();
  part("answer").replaceChildren();
}

function tell(text, className = "") {
  part("answer").replaceChildren(create("p", { textContent: text, className }));
}

function thumbnail(photo) {
  const button = create("button", { title: `Remove ${photo.name}` });
  const image = create("img", { src: URL.createObjectURL(photo), alt: photo.name });
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  button.onclick = () => choose(photos.filter((other) => other !== photo));
  button.append(image);
  return button;
}

function choose(files) {
  forget();
  const limit = Number(picker.dataset.mostBytes);
  const fits = (file) => file.size < limit - 1e4;
  const huge = files.find((file) => !fits(file));
  if (huge) tell(`${huge.name} is over the limit of ${limit / 1e6} MB. Save a smaller copy.`, "problem");
  photos = files.filter(fits);
  part("photos").replaceChildren(...photos.slice(0, MOST_THUMBNAILS).map(thumbnail));
  part("hint").textContent = photos.length ? `${photos.length} photo${photos.length > 1 ? "s" : ""}` : "Drop photos here";
  part("clear").hidden = !photos.length;
}

async function post(path, files, names, values, signal) {
  const body = new FormData();
  files.forEach((file) => body.append("photo", file));
  names.forEach((name, place) => body.append(name, values[place] ?? ""));
  const response = await fetch(path, { method: "POST", body, signal }).catch(() => {
    throw new Error("The photos could not be sent. Check that the server is running, and try again.");
  });
  if (response.ok) return response.text();
  throw new Error((await response.json().catch(() => ({}))).detail ?? "The server failed. Its terminal says why.");
}

const asked = (work) => async (names, values) => {
  forget();
  const { signal } = asking;
  askedWith = JSON.stringify(values);
  try {
    if (!photos.length) throw new Error("Add a photo first.");
    await work((path, files) => post(path, files, names, values, signal));
  } catch (error) {
    if (signal.aborted) return;
    tell(error.message, "problem");
  }
  part("answer").scrollIntoView({ block: "nearest" });
};

async function identifyOne(send) {
  tell("Looking…");
  part("answer").innerHTML = await send("identify.html", photos);
}

// A request for each photo shows progress, and lets other visitors take their turn.
async function identifyEach(send) {
  const lines = [];
  let unusable = 0;
  for (const [done, photo] of photos.entries()) {
    tell(`Looking at photo ${done + 1} of ${photos.length}…`);
    const table = await send("identify.csv", [photo]);
    lines.push(done ? table.slice(table.indexOf("\n") + 1) : table);
    if (!table.trimEnd().endsWith(",")) unusable += 1; // The last column is `problem`.
  }
  const problems = unusable ? ` The column “problem” says why ${unusable} could not be used.` : "";
  tell(`Named ${photos.length - unusable} of ${photos.length} photos.${problems}`);
  const href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  part("answer").append(create("a", { href, download: "predictions.csv", textContent: "Download predictions.csv" }));
}

for (const input of picker.querySelectorAll("input")) {
  input.onchange = () => {
    choose([...photos, ...input.files]);
    input.value = "";
  };
}
picker.querySelector("#clear").onclick = () => choose([]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  choose([...photos, ...event.dataTransfer.files]);
};
window.snakeclef = {
  identifyOne: asked(identifyOne),
  identifyEach: asked(identifyEach),
  fieldChanged: (names, values) => JSON.stringify(values) === askedWith || forget(),
};
