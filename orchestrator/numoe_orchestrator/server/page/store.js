// Keeps conversations and settings in the browser. Each conversation has a key of its own, so that tabs lose none.

const CONVERSATION = "numoe.conversation.";
const SETTINGS = "numoe.settings";

function read(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

export function newConversation() {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { version: 1, id, changed: Date.now(), messages: [] };
}

export function loadConversation(id) {
  const conversation = read(CONVERSATION + id);
  return Array.isArray(conversation?.messages) ? conversation : null;
}

// The latest comes first.
export function allConversations() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(CONVERSATION));
  const conversations = keys.map((key) => loadConversation(key.slice(CONVERSATION.length))).filter(Boolean);
  return conversations.sort((one, other) => other.changed - one.changed);
}

// Returns false if the browser has no room for it.
export function saveConversation(conversation) {
  conversation.changed = Date.now();
  try {
    localStorage.setItem(CONVERSATION + conversation.id, JSON.stringify(conversation));
    return true;
  } catch {
    return false;
  }
}

export function deleteConversation(id) {
  localStorage.removeItem(CONVERSATION + id);
}

export function loadSettings() {
  return read(SETTINGS) ?? {};
}

export function changeSettings(changes) {
  localStorage.setItem(SETTINGS, JSON.stringify({ ...loadSettings(), ...changes }));
}
