package mqrun;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.function.Consumer;

/** One line's message or batch, from its start to its answer. */
final class Delivery {
    private final JsonNode line;
    private final Consumer<JsonNode> say;
    private Thread thread;
    private boolean isCancelled;

    Delivery(JsonNode line, Consumer<JsonNode> say) {
        this.line = line;
        this.say = say;
    }

    void run(BatchHandler handler) {
        List<Message> messages = new ArrayList<>();
        Iterable<JsonNode> all = line.has("messages") ? line.get("messages") : List.of(line);
        for (JsonNode fields : all) {
            int index = messages.size();
            messages.add(new Message(fields, (level, text) -> say.accept(
                    reply().put("index", index).put("log", text).put("level", level.name().toLowerCase(Locale.ROOT)))));
        }
        ObjectNode answer = reply();
        try {
            enter(Thread.currentThread());
            handler.handle(List.copyOf(messages));
            for (Message message : messages) {
                Result.of(message).writeTo(line.has("messages") ? answer.withArray("/outcomes").addObject() : answer);
            }
        } catch (Throwable error) {
            answer = reply();
            Result.failure(messages.get(0), error).writeTo(answer);
        } finally {
            // The thread goes on to other deliveries.
            enter(null);
            Thread.interrupted();
        }
        say.accept(answer);
    }

    synchronized void cancel() {
        isCancelled = true;
        enter(thread);
    }

    private synchronized void enter(Thread running) {
        thread = running;
        if (isCancelled && thread != null) {
            thread.interrupt();
        }
    }

    private ObjectNode reply() {
        return Message.JSON.createObjectNode().put("delivery", line.get("delivery").asLong());
    }
}
