package mqrun;

import com.fasterxml.jackson.databind.JsonNode;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;

/** A worker for mqrun. Make it first: from then on, System.out goes to mqrun's log. */
public final class Worker {
    /** A step before the first handler or after the last. */
    @FunctionalInterface
    public interface Hook {
        void run() throws Exception;
    }

    private final PrintStream answers =
            new PrintStream(new FileOutputStream(FileDescriptor.out), false, StandardCharsets.UTF_8);
    private final Map<Long, Delivery> running = new ConcurrentHashMap<>();
    private Hook setup = () -> {};
    private Hook close = () -> {};
    private Consumer<Boolean> draining = isDraining -> {};

    public Worker() {
        System.out.flush();
        System.setOut(System.err);
    }

    /** For a unit test: runs a handler as a worker would. */
    public static Result run(Handler handler, Message message) {
        return runBatch(singly(handler), List.of(message)).get(0);
    }

    /** Like {@link #run}, for a batch handler. */
    public static List<Result> runBatch(BatchHandler handler, List<Message> messages) {
        try {
            handler.handle(messages);
            return messages.stream().map(Result::of).toList();
        } catch (Exception error) {
            return Collections.nCopies(messages.size(), Result.failure(messages.get(0), error));
        }
    }

    /** Runs before the worker is ready. */
    public Worker onSetup(Hook hook) {
        setup = hook;
        return this;
    }

    /** Runs after the last handler. */
    public Worker onClose(Hook hook) {
        close = hook;
        return this;
    }

    /** Gets true when the consumer begins to drain, and false when it runs again. It must not block. */
    public Worker onDraining(Consumer<Boolean> hook) {
        draining = hook;
        return this;
    }

    /** Handles messages, each on a thread, until mqrun has no more. */
    public void serve(Handler handler) throws Exception {
        serveBatches(singly(handler));
    }

    /** Like {@link #serve}, for a consumer with {@code batch}. */
    public void serveBatches(BatchHandler handler) throws Exception {
        setup.run();
        ExecutorService threads = Executors.newCachedThreadPool();
        try {
            listen(handler, threads);
        } finally {
            threads.shutdown();
            threads.awaitTermination(Long.MAX_VALUE, TimeUnit.SECONDS);
            close.run();
        }
    }

    private void listen(BatchHandler handler, ExecutorService threads) throws IOException {
        // An earlier print may have left its line open.
        say("\n{\"ready\": true, \"accepts\": [\"cancel\", \"drain\"]}");
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String text = input.readLine(); text != null; text = input.readLine()) {
            JsonNode line = Message.JSON.readTree(text);
            if (line.has("delivery")) {
                long number = line.get("delivery").asLong();
                Delivery delivery = new Delivery(line, this::say);
                running.put(number, delivery);
                threads.execute(() -> {
                    delivery.run(handler);
                    running.remove(number);
                });
            } else if (line.has("draining")) {
                draining.accept(line.get("draining").asBoolean());
            } else {
                Delivery cancelled = running.get(line.path("cancel").asLong());
                if (cancelled != null) {
                    cancelled.cancel();
                }
            }
        }
    }

    private void say(Object line) {
        answers.print(line + "\n");
    }

    private static BatchHandler singly(Handler handler) {
        return messages -> {
            // mqrun runs the messages of a batch that fails one at a time, so this mistake loses nothing.
            if (messages.size() > 1) {
                throw new Retry("this consumer has `batch`, so call serveBatches");
            }
            handler.handle(messages.get(0));
        };
    }
}
