// socket.mjs URL COUNT MESSAGE...: sends the messages on a WebSocket, and prints the first COUNT replies as JSON.

const [url, count, ...messages] = process.argv.slice(2);
const socket = new WebSocket(url);
const replies = [];

socket.onopen = () => {
  for (const message of messages) socket.send(message);
};
socket.onmessage = ({ data }) => {
  if (replies.push(JSON.parse(data)) === Number(count)) socket.close();
};
socket.onclose = () => console.log(JSON.stringify(replies));
setTimeout(() => process.exit(1), 20_000).unref();
