package mqrun

import (
	"fmt"
	"time"
)

// incoming is any line that mqrun writes.
type incoming struct {
	wireMessage
	Delivery uint64        `json:"delivery"`
	Messages []wireMessage `json:"messages"`
	Cancel   uint64        `json:"cancel"`
	Draining *bool         `json:"draining"`
}

type wireMessage struct {
	Message
	Text string `json:"body"`
}

type answer struct {
	Delivery uint64         `json:"delivery,omitempty"`
	Outcome  string         `json:"outcome,omitempty"`
	Error    string         `json:"error,omitempty"`
	Delay    string         `json:"delay,omitempty"`
	Send     []wireOutgoing `json:"send,omitempty"`
	Outcomes []answer       `json:"outcomes,omitempty"`
}

type wireOutgoing struct {
	Outgoing
	Wait string `json:"delay,omitempty"`
}

func (line *incoming) batch(say func(any)) []*Message {
	all := line.Messages
	if all == nil {
		all = []wireMessage{line.wireMessage}
	}
	batch := make([]*Message, len(all))
	for i := range all {
		index, m := i, all[i].Message
		if m.Body == nil {
			m.Body = []byte(all[i].Text)
		}
		m.log = func(level Level, text string) {
			say(map[string]any{"delivery": line.Delivery, "index": index, "log": text, "level": level})
		}
		batch[i] = &m
	}
	return batch
}

func (line *incoming) answer(results []Result, failedAsWhole bool) answer {
	var said answer
	if failedAsWhole || line.Messages == nil {
		said = encode(results[0])
	} else {
		for _, result := range results {
			said.Outcomes = append(said.Outcomes, encode(result))
		}
	}
	said.Delivery = line.Delivery
	return said
}

func encode(result Result) answer {
	said := answer{Outcome: result.Outcome, Delay: duration(result.Delay)}
	if result.Err != nil {
		said.Error = result.Err.Error()
	}
	for _, followUp := range result.Send {
		if followUp.Body == nil {
			followUp.Body = []byte{}
		}
		said.Send = append(said.Send, wireOutgoing{followUp, duration(followUp.Delay)})
	}
	return said
}

func duration(d time.Duration) string {
	if d <= 0 {
		return ""
	}
	return fmt.Sprintf("%dms", d.Milliseconds())
}
